"""From sorted events to the arrays, context and windows that models read. Only numpy and Arrow."""
