"""Input validation: whether some tables would give a model's right results."""
