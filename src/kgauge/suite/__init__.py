"""Benchmark files, their results files, and the regression gate."""
