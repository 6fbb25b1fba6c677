"""Keeping things running: schedules, work pools and dashboards."""
