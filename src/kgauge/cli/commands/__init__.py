"""One module for each command, which holds a function named `command`."""
