"""Terminal tables of tuning entries."""

from collections.abc import Iterable, Sequence

from kgauge.display.table import Table
from kgauge.tuner.session import Lookup
from kgauge.tuner.store.entries import Entry, Key, in_order
from kgauge.tuner.trials import count_statuses, describe_margin
from kgauge.tuner.values import label_of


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


def _outcome(entry: Entry | None) -> list[str]:
    return [label_of(entry.config), f"{entry.median_us:,.2f}", _speedup(entry)] if entry else ["", "", ""]


def entries_table(entries: Iterable[Entry]) -> Table:
    rows = []
    for entry in in_order(entries):
        key = entry.key
        version = key.version if key.version is not None else f"source {(key.source or '')[:7]}"
        rows.append([key.name, version, _where(key), _arguments(key), _sizes(key), *_outcome(entry)])
    return Table(("name", "version", "on", "arrays", "key", "config", "median µs", "over default"), rows, [6])


def lookups_table(lookups: Sequence[Lookup]) -> Table:
    rows = []
    for key, status, entry, result in lookups:
        config, time, speedup = _outcome(entry)
        if result and result.over_default:
            speedup = describe_margin(result.over_default)
        trials = count_statuses(result.trials) if result else ""
        rows.append([key.name, _where(key), _arguments(key), _sizes(key), status, config, time, speedup, trials])
    columns = "name", "on", "arrays", "key", "status", "config", "median µs", "over default", "trials"
    return Table(columns, rows, [6])
