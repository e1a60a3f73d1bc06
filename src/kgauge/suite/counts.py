"""The rows of `kgauge count`, for a terminal and as a JSON file."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kgauge.counters.count import count
from kgauge.counters.results import CountReport
from kgauge.display.table import Parts
from kgauge.storage.formats import Format
from kgauge.suite.benchmark_file import BenchmarkPoint
from kgauge.suite.case import Case
from kgauge.suite.results import Row
from kgauge.suite.rows import each_entry

COUNTERS = Format("kgauge-counters", 1)
CountRow = tuple[Row, CountReport | None]


def count_point(point: BenchmarkPoint, metrics: Sequence[str] | None, cache: str) -> Iterator[CountRow]:
    def run(fn: Callable[..., Any], case: Case) -> CountReport:
        return count(fn, case.args, kwargs=case.kwargs, metrics=metrics, setup=case.setup, cache=cache)

    # This format keeps a parameter that is a list or a dict as it is.
    return ((dataclasses.replace(row, parameters=point.parameters), report) for row, report in each_entry(point, run))


def count_parts(row: Row, report: CountReport | None) -> Parts:
    return [row.label, *([f"{row.status}: {row.message}"] if report is None else report._parts()), ""]


def counts_json(rows: Sequence[CountRow], device: str, chip: str) -> str:
    return COUNTERS.dumps(device=device, chip=chip, rows=[row.head() | _fields(report) for row, report in rows])


def _fields(report: CountReport | None) -> dict[str, Any]:
    if report is None:
        return {}
    kernels = [
        dataclasses.asdict(kernel) | {"values": {m: v if math.isfinite(v) else None for m, v in kernel.values.items()}}
        for kernel in report
    ]
    return {"passes": report.passes, "cache": report.cache, "notes": report.notes, "kernels": kernels}
