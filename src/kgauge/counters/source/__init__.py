"""From a kernel's machine code and its samples to the lines that the user wrote."""
