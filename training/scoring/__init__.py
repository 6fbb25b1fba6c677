"""Running a finished model over a table."""
