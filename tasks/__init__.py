"""One retryable Prefect task per stage."""
