"""Turns a pointwise function into one kernel: function → graph → layout → plan → CUDA text → launcher."""
