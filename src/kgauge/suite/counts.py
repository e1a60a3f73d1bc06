"""Counts the entries of one benchmark point. A failure costs one row, unless the machine is at fault."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kgauge.counters.count import count
from kgauge.counters.results import CountReport
from kgauge.cupti.profiler_calls import CountersUnavailable
from kgauge.errors import SetupError
from kgauge.suite.benchmark_file import BenchmarkPoint
from kgauge.suite.case import Skipped


class CountRow(NamedTuple):
    point: BenchmarkPoint
    entry: str
    status: str  # "ok", "failed" or "skipped"
    message: str = ""
    report: CountReport | None = None


def count_point(point: BenchmarkPoint, metrics: Sequence[str], cache: str) -> Iterator[CountRow]:
    def problem(entry: str, error: Exception) -> CountRow:
        if isinstance(error, SetupError | CountersUnavailable):
            raise error
        if isinstance(error, Skipped):
            return CountRow(point, entry, "skipped", str(error))
        return CountRow(point, entry, "failed", f"{type(error).__name__}: {error}")

    try:
        case = point.build()
    except Exception as error:
        yield problem("", error)
        return
    for name, entry in case._named().items():
        try:
            report = count(entry, case.args, kwargs=case.kwargs, metrics=metrics, setup=case.setup, cache=cache)
        except Exception as error:
            yield problem(name, error)
        else:
            yield CountRow(point, name, "ok", report=report)
