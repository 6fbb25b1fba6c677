"""Taking a config through its stages: keys, child processes and reuse."""
