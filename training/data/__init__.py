"""From a user's table to memory-mapped arrays and batches."""
