"""Files that kgauge keeps: written atomically, and read against a declared format."""
