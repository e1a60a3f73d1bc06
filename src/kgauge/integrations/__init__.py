"""Glue for torch, Triton, CuPy, JAX, Ray and pytest. Each module imports its framework, so each loads on demand."""
