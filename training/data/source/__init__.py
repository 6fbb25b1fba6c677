"""Reading a user's files into one typed table of events."""
