"""How a kernel's work is divided between blocks and threads."""
