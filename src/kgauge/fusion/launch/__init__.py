"""From a graph and a call's arrays to launched kernels."""
