"""What counters and samples say about a kernel: occupancy, roofs, its bound, its lines and its faults."""
