"""The stand-ins for NumPy and CuPy arrays."""
