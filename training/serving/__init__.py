"""A finished model: its folder, scoring with it, and the registry."""
