"""`kgauge report`: what to fix first in a trace, as text and as a page."""
