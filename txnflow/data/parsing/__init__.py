"""Parsing values as people write them: text, numbers and timestamps."""
