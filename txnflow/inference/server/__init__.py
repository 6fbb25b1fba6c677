"""Scoring events as they arrive, from a history that the server keeps."""
