"""Tuned entries and unfinished runs, on disk."""
