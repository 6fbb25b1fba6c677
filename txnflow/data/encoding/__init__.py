"""The SQL that takes the table of events to sorted batches, and drives their encoding."""
