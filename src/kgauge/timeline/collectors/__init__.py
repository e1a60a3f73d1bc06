"""What records while a trace is open."""
