"""One adapter for each library that owns arrays."""
