"""Traces as files for viewers."""
