"""Search spaces, and the choice of which configs to try."""
