"""The binding to CUPTI, and who holds it now."""
