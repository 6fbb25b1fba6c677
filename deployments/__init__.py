"""Where flows run: the embedded Prefect server, schedules and work pools."""
