"""Stage folders, checkpoints and runs on disk."""
