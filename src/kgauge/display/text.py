"""Tables for a terminal. rich is imported on first use, since every result's module imports this one."""

import io
import sys
from typing import Any, TextIO

from kgauge.display.table import Parts, Table, one_line

_PIPE_WIDTH = 400  # a pipe or a log has no width to fold lines at
_STYLES = {"failed": "red", "wrong": "red", "regressed": "red", "broken": "red", "FAIL": "red", "unclear": "yellow"}


def show(parts: Parts, file: TextIO | None = None) -> None:
    from rich.console import Console
    from rich.text import Text

    file = file or sys.stdout
    if hasattr(file, "reconfigure"):
        file.reconfigure(errors="replace")  # an ASCII terminal has no µ
    console = Console(file=file, width=None if file.isatty() else _PIPE_WIDTH, highlight=False, force_jupyter=False)
    for part in parts:
        drawn = Text(one_line(part)) if isinstance(part, str) else _drawn(part.tidied())
        console.print(drawn, soft_wrap=isinstance(part, str))


def as_text(parts: Parts) -> str:
    from rich.text import Text

    show(parts, text := io.StringIO())
    return "\n".join(line.rstrip() for line in Text.from_ansi(text.getvalue()).plain.splitlines())


def _drawn(table: Table) -> Any:
    import rich.box
    import rich.table
    from rich.text import Text

    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(table.columns):
        drawn.add_column(Text(name), justify="right" if index in table.numeric else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(str(cell), _STYLES.get(str(cell), "")) for cell in row))
    return drawn
