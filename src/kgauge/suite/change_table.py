"""What `kgauge compare` found, for a terminal or as Markdown."""

import collections
from collections.abc import Iterator, Sequence

from kgauge.display.table import Table
from kgauge.suite.regression import DOUBTFUL, FAILING, Change

_COLUMNS = ("row", "old µs", "new µs", "change", "interval", "verdict", "note")
_ORDER = (*FAILING, *DOUBTFUL, "improved", "ok")
_MAX_NOTE = 120


def _cells(changes: Sequence[Change]) -> Iterator[list[str]]:
    for change in sorted(changes, key=lambda change: _ORDER.index(change.verdict)):
        times = ["" if time is None else f"{time:,.2f}" for time in (change.old_us, change.new_us)]
        ratio = change.ratio
        shift = [f"{ratio.value - 1:+.1%}", f"{ratio.low - 1:+.1%} to {ratio.high - 1:+.1%}"] if ratio else ["", ""]
        yield [change.label, *times, *shift, change.verdict, change.note[:_MAX_NOTE]]


def tally(changes: Sequence[Change]) -> str:
    counts = collections.Counter(change.verdict for change in changes)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in _ORDER if counts[verdict])


def change_table(changes: Sequence[Change]) -> Table:
    return Table(_COLUMNS, list(_cells(changes)), range(1, 5))
