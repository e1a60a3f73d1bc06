"""The commands, and their exit statuses."""

CHECK_FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
