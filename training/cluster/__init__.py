"""Where the partitions' work runs: in this process, or on Ray."""
