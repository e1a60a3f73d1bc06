"""Terminal tables whose cells are text, whatever a user has put in them."""

import re
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]+")
_PIPE_WIDTH = 400
_STYLES = {"failed": "red", "wrong": "red", "regressed": "red", "broken": "red", "FAIL": "red", "unclear": "yellow"}


def one_line(text: object) -> str:
    return _CONTROL.sub(" ", str(text)).strip()


def plain_table(columns: Sequence[str], rows: Iterable[Sequence[str]], right: Iterable[int] = ()) -> Table:
    """Columns that are empty throughout are left out. `right` lists those that hold numbers."""
    cells, numeric = list(rows), set(right)
    used = [index for index in range(len(columns)) if any(row[index] for row in cells)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index in used:
        table.add_column(
            Text(one_line(columns[index])), justify="right" if index in numeric else "left", overflow="fold"
        )
    for row in cells:
        table.add_row(*(Text(one_line(row[index]), _STYLES.get(row[index], "")) for index in used))
    return table


def show(parts: Iterable[str | Table], file: TextIO | None = None) -> None:
    """A pipe or a log has no width to fold lines at."""
    file = file or sys.stdout
    if hasattr(file, "reconfigure"):
        file.reconfigure(errors="replace")  # an ASCII terminal has no µ
    console = Console(file=file, width=None if file.isatty() else _PIPE_WIDTH, highlight=False)
    for part in parts:
        console.print(Text(one_line(part)) if isinstance(part, str) else part, soft_wrap=isinstance(part, str))
