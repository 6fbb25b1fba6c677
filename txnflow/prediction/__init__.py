"""What is predicted: a task is an anchor (an event, or an entity at a cutoff) and an output type."""
