"""Reading a user's table into typed events."""
