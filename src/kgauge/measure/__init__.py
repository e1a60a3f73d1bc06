"""How long GPU work takes: timers, sampling, comparisons and benchmark files."""
