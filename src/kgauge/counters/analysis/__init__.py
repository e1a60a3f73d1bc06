"""What counters say about a kernel: occupancy, traffic, roofs and its bound."""
