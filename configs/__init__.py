"""Commented YAML presets."""
