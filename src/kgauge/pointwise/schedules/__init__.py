"""One module for each schedule. Each has `plan`, a pure function that raises `Ineligible` where it cannot apply."""
