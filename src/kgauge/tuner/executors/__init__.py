"""Where trials run: in this process, in a spawned one, or on a cluster."""
