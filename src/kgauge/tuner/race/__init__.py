"""Building, checking and timing candidates in one process."""
