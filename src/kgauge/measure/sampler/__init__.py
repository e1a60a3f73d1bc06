"""Draws samples of callables' times, with the cache and the arguments in a known state."""
