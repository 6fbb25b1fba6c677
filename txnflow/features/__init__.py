"""From sorted events to the tokens, point-in-time features and windows that models read, in numpy and Arrow."""
