"""Counters for a running program, without replay."""
