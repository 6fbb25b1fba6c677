"""Commands, progress display and exit codes."""
