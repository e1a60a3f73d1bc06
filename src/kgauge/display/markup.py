"""Tables as HTML, for notebooks, and as Markdown, for pull requests."""

import html
import re
from collections.abc import Iterable

from kgauge.display.table import Parts, Table, one_line

MAX_HTML_ROWS = 50


def as_html(parts: Parts) -> str:
    body = "\n".join(_tagged("p", [part]) if isinstance(part, str) else _html_table(part.tidied()) for part in parts)
    # The two classes stop MathJax from reading a name with dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">\n{body}\n</div>'


def _html_table(table: Table) -> str:
    rows = "".join(f"<tr>{_tagged('td', row)}</tr>\n" for row in table.rows[:MAX_HTML_ROWS])
    hidden = len(table.rows) - MAX_HTML_ROWS
    note = f"<p>{hidden} more rows are not shown.</p>" * (hidden > 0)
    return f"<table>\n<thead><tr>{_tagged('th', table.columns)}</tr></thead>\n<tbody>\n{rows}</tbody>\n</table>{note}"


def _tagged(tag: str, texts: Iterable[object]) -> str:
    return "".join(f"<{tag}>{html.escape(one_line(text))}</{tag}>" for text in texts)


def as_markdown(parts: Parts) -> str:
    return "\n\n".join(_escaped(part) if isinstance(part, str) else _markdown_table(part.tidied()) for part in parts)


def _markdown_table(table: Table) -> str:
    rule = ["---:" if index in table.numeric else "---" for index in range(len(table.columns))]
    return "\n".join(f"| {' | '.join(map(_escaped, row))} |" for row in (table.columns, rule, *table.rows))


def _escaped(text: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|~&#$@!])", r"\\\1", one_line(text))
