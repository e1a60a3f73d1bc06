"""From a graph and a schedule to CUDA text."""
