"""Which variant is fastest: spaces, search, checks, racing, the store and executors."""
