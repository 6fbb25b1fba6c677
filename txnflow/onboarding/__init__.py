"""A newcomer's first steps: `init`, `check` and the demo's table."""
