"""Hardware counters: by replay with `count`, or live in a trace."""
