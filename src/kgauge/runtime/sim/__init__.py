"""The `sim` platform: the GPU's kernel text, built by the host's C++ compiler and run block by block."""
