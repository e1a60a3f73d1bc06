"""Results that print as one table."""

from typing import TypeVar

from kgauge.display.markup import as_html
from kgauge.display.table import Parts, Table
from kgauge.display.text import as_text

T = TypeVar("T")
_PRINTED_ROWS = 25


class Tabular:
    def _table(self, limit: int) -> Table:
        raise NotImplementedError

    def _parts(self) -> Parts:
        yield (table := self._table(_PRINTED_ROWS))
        if hidden := len(self) - len(table.rows):  # type: ignore[arg-type]
            yield f"{hidden:,} shorter rows are left out."

    def __repr__(self) -> str:
        return as_text(self._parts())

    def _repr_html_(self) -> str:
        return as_html(self._parts())


class Listing(Tabular, list[T]):
    pass
