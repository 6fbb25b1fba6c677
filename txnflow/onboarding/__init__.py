"""The commands for a first table, `init` and `check`, and the demo's simulated table."""
