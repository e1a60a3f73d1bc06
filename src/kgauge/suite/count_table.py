"""Counters as terminal tables and as a JSON file."""

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from kgauge.counters.launches import short_name
from kgauge.counters.metrics.overview import MEANINGS, format_value, label
from kgauge.counters.results import CountedKernel
from kgauge.storage.atomic import write_atomically
from kgauge.suite.counts import CountRow

_KERNELS_PER_TABLE = 3


def count_view(row: CountRow) -> Group:
    title = Text(f"{row.point.label}: {row.entry}" if row.entry else row.point.label, "bold")
    if (report := row.report) is None:
        return Group(title, Text(f"{row.status}: {row.message}\n"))
    starts = range(0, len(report), _KERNELS_PER_TABLE)
    tables = [_table(report[start : start + _KERNELS_PER_TABLE], report.metrics) for start in starts]
    return Group(title, Text(report._headline), *tables, *(Text(f"{note}\n") for note in report.notes))


def _table(kernels: Sequence[CountedKernel], metrics: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column(overflow="fold")
    for kernel in kernels:
        table.add_column(Text(short_name(kernel.name)), justify="right", overflow="fold")
    table.add_row("Time (µs)", *(f"{kernel.duration_us:,.2f}" for kernel in kernels))
    for metric in metrics:
        table.add_row(Text(label(metric)), *(format_value(metric, kernel.values[metric]) for kernel in kernels))
    return table


def legend(metrics: Sequence[str]) -> Text:
    return Text("\n".join(f"{MEANINGS[m].name}: {MEANINGS[m].meaning}" for m in metrics if m in MEANINGS), "dim")


def write_counts(path: Path, rows: Sequence[CountRow], device: str, chip: str) -> None:
    document = {"format": "kgauge-counters", "version": 1, "device": device, "chip": chip}
    write_atomically(path, json.dumps(document | {"rows": list(map(_fields, rows))}, indent=1, default=str).encode())


def _fields(row: CountRow) -> dict[str, Any]:
    fields = {"benchmark": row.point.benchmark, "parameters": row.point.parameters, "entry": row.entry}
    fields |= {"status": row.status, "message": row.message}
    if (report := row.report) is None:
        return fields
    kernels = [
        dataclasses.asdict(kernel) | {"values": {m: v if math.isfinite(v) else None for m, v in kernel.values.items()}}
        for kernel in report
    ]
    return fields | {"passes": report.passes, "cache": report.cache, "notes": report.notes, "kernels": kernels}
