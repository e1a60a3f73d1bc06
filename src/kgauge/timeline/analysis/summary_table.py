"""A trace's summary as terminal tables."""

import io
import re
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from kgauge.timeline.recorded import short_name

if TYPE_CHECKING:
    from kgauge.timeline.analysis.summary import KernelScopes, Summary, SummaryRow

ROWS_PER_KIND, _NAME_WIDTH = 15, 56


def _text(value: str) -> Text:
    """Shown as it is: no markup, and no control character that a terminal would obey."""
    return Text(re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: repr(match[0])[1:-1], value))


def _name(value: str) -> Text:
    return _text(value if len(value) <= _NAME_WIDTH else value[: _NAME_WIDTH - 1] + "…")


def _table(title: str, left: Iterable[str], right: Iterable[str] = ()) -> Table:
    table = Table(title=_text(title), box=box.SIMPLE_HEAD, title_justify="left", caption_justify="left")
    for name in left:
        table.add_column(name, overflow="fold")
    for name in ("count", "total µs", "median µs", "IQR µs", *right):
        table.add_column(_name(name), justify="right", min_width=len(name), no_wrap=True)
    return table


def _figures(entry: "SummaryRow") -> list[str]:
    if entry.kind == "mark":
        return [f"{entry.count:,}", "", "", ""]
    return [f"{entry.count:,}", f"{entry.total_us:,.1f}", f"{entry.median_us:,.2f}", f"{entry.spread_us:,.2f}"]


def _inside(kernel: "KernelScopes") -> Table:
    where = " on sim (not GPU times)" if kernel.platform == "sim" else ""
    launches = f"{kernel.launches:,} launch{'es' * (kernel.launches != 1)}"
    table = _table(f"Inside {kernel.name}{where}, {launches}", ["scope"], [role or "share" for role in kernel.shares])
    for name, entry in kernel.scopes.items():
        shares = [f"{of_role[name]:.1%}" if name in of_role else "" for of_role in kernel.shares.values()]
        table.add_row(_name(name), *_figures(entry), *shares)
    if kernel.sm_imbalance is not None and kernel.platform != "sim":
        table.caption = f"SMs used: {kernel.sms}. The busiest worked {kernel.sm_imbalance:.2f}× as long as the mean."
    return table


def tables(summary: "Summary", rows_per_kind: int = ROWS_PER_KIND) -> RenderableType:
    table = _table(f"{summary.wall_us / 1e3:,.1f} ms on {summary.ran_on}", ("kind", "name"))
    seen: Counter[str] = Counter()
    for entry in summary.values():
        if entry.kind not in ("scope", "mark"):
            seen[entry.kind] += 1
            if seen[entry.kind] <= rows_per_kind:
                name = short_name(entry.name) if entry.kind == "kernel" else entry.name
                table.add_row(
                    f"sim {entry.kind}" if entry.platform == "sim" else entry.kind, _name(name), *_figures(entry)
                )
    if hidden := sum(max(count - rows_per_kind, 0) for count in seen.values()):
        table.caption = f"{hidden:,} shorter rows are left out."
    return Group(table, *map(_inside, summary.kernels.values()), *(_text(f"Note: {note}") for note in summary.notes))


def as_text(summary: "Summary") -> str:
    text = io.StringIO()
    Console(file=text, width=120, force_jupyter=False, color_system=None).print(tables(summary))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
