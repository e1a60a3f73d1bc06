"""From a kernel's text to a binary, through the compile cache."""
