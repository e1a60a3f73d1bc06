"""What can be tuned, and what identifies a call and its code."""
