"""Pure functions of what a trace recorded."""
