"""Which metrics a chip has, and which of them kgauge picks."""
