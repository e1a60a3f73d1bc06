"""The table that every result is shown as. Its cells stay text, whatever a user has put in them."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

_BREAKS = re.compile("[\t\n\r]+")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    numeric: Collection[int] = ()  # the columns that are aligned right

    def tidied(self) -> "Table":
        """With one line of text in each cell, and without the columns that are empty throughout."""
        rows = [list(map(one_line, row)) for row in self.rows]
        used = [index for index in range(len(self.columns)) if not rows or any(row[index] for row in rows)]
        return Table(
            [one_line(self.columns[index]) for index in used],
            [[row[index] for index in used] for row in rows],
            [place for place, index in enumerate(used) if index in self.numeric],
        )


Parts = Iterable[str | Table]
"""What a printer takes: tables, and the lines of text around them."""


def one_line(text: object) -> str:
    """No character is left that a terminal would obey."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], _BREAKS.sub(" ", str(text))).rstrip()


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def interval_text(low: float, high: float, digits: int = 2) -> str:
    return f"{low:,.{digits}f} to {high:,.{digits}f}" if math.isfinite(high) else "too few samples"
