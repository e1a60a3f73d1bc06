"""Terminal tables of tuning entries."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from kgauge.tuner.entries import Entry, Key, in_order
from kgauge.tuner.session import Lookup
from kgauge.tuner.trials import count_statuses, describe_margin
from kgauge.tuner.values import label_of


def _table(*columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for column in columns:
        table.add_column(column, justify="right" if column.endswith("µs") else "left", overflow="fold")
    return table


def _add(table: Table, *cells: str) -> None:
    table.add_row(*(Text("".join(c if c.isprintable() else "?" for c in cell)) for cell in cells))


def _where(key: Key) -> str:
    return key.gpu if key.platform == "cuda" else f"{key.platform} (not a GPU time)"


def _arguments(key: Key) -> str:
    groups: dict[str, list[str]] = {}
    for name, layout in key.arguments.items():
        groups.setdefault(str(layout).removesuffix(" contiguous"), []).append(name)
    return "; ".join(f"{', '.join(names)}: {layout}" for layout, names in groups.items())


def _sizes(key: Key) -> str:
    """The extents of one array go together, as in x=64×4096."""
    groups: dict[str, list[str]] = {}
    for name, size in key.key.items():
        array, is_extent, _ = name.partition(".shape[")
        whole = is_extent and f" {sum(n.startswith(f'{array}.shape[') for n in key.key)}d " in str(
            key.arguments.get(array)
        )
        groups.setdefault(array if whole else name, []).append(str(size))
    return ", ".join(f"{name}={'×'.join(sizes)}" for name, sizes in groups.items())


def _speedup(entry: Entry) -> str:
    return "" if entry.speedup_over_default is None else f"{entry.speedup_over_default:.2f}×"


def entries_table(entries: Iterable[Entry]) -> Table:
    table = _table("name", "version", "on", "arrays", "key", "config", "median µs", "over default")
    for entry in in_order(entries):
        key = entry.key
        version = key.version if key.version is not None else f"source {(key.source or '')[:7]}"
        cells = _where(key), _arguments(key), _sizes(key), label_of(entry.config), f"{entry.median_us:,.2f}"
        _add(table, key.name, version, *cells, _speedup(entry))
    return table


def lookups_table(lookups: Sequence[Lookup], ran_on: str) -> Table:
    table = _table("name", "arrays", "key", "status", "config", "median µs", "over default", "trials")
    table.title, table.title_justify = Text(f"Tuning on {ran_on}"), "left"
    for key, outcome, entry, result in lookups:
        cells = [label_of(entry.config), f"{entry.median_us:,.2f}", _speedup(entry)] if entry else ["", "", ""]
        if result and result.over_default:
            cells[2] = describe_margin(result.over_default)
        _add(
            table,
            key.name,
            _arguments(key),
            _sizes(key),
            outcome,
            *cells,
            count_statuses(result.trials) if result else "",
        )
    return table
