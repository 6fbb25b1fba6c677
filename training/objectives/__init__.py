"""What a network is trained to do. A new objective is a file here, and its network in `HEADS`."""
