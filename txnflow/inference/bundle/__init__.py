"""A finished model's folder."""
