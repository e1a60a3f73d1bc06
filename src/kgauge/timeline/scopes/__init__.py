"""In-kernel scopes: the recording build, its buffers, and how they are decoded."""
