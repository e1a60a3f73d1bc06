"""One table model, printed as text, Markdown or HTML."""
