"""The one loop over the entries of a benchmark point. A failure costs one row, never the run."""

import dataclasses
import gc
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from kgauge.cupti.profiler_calls import CountersUnavailable
from kgauge.errors import SetupError
from kgauge.measure.options import Options
from kgauge.measure.side_by_side import Timed, run_side_by_side
from kgauge.suite.benchmark_file import BenchmarkPoint
from kgauge.suite.case import Case, Skipped
from kgauge.suite.results import Row, Run, scalar

T = TypeVar("T")


def each_entry(
    point: BenchmarkPoint,
    run: Callable[[Callable[..., Any], Case], T] | None = None,
    *,
    timing: Options | None = None,
    fatal: tuple[type[Exception], ...] = (),
) -> Iterator[tuple[Row, T | None]]:
    """A row for each entry, with what `run` gave for it. With `timing`, the entries are first timed side by side.

    It raises the errors in `fatal`, and those of the machine's set-up, which would fail every row alike.
    """
    blank = Row(point.benchmark, {str(name): scalar(value) for name, value in point.parameters.items()}, "", "ok")

    def failed(entry: str, error: BaseException) -> Row:
        if isinstance(error, (SetupError, CountersUnavailable, *fatal)):
            raise error
        status, message = _problem(error)
        return dataclasses.replace(blank, entry=entry, status=status, message=message)

    try:
        case, timed = point.build(), {}
        if timing:
            options = dataclasses.replace(timing, setup=case.setup, nbytes=case.nbytes, flops=case.flops)
            timed = run_side_by_side(case._named(), case.args, case.kwargs, options, case.check, raising=False)
    except (Exception, SystemExit) as error:
        yield failed("", error), None
        return
    for index, (name, fn) in enumerate(case._named().items()):
        row, value = dataclasses.replace(blank, entry=name), None
        try:
            if timed:
                row = _with_time(row, timed.pop(name), unchecked=bool(case.check and index))
            value = run(fn, case) if run else None
        except (Exception, SystemExit) as error:
            row = failed(name, error)
        yield row, value


def time_point(point: BenchmarkPoint, options: Options) -> list[Row]:
    rows = [row for row, _ in each_entry(point, timing=options)]
    if any(row.status == "failed" for row in rows):
        gc.collect()  # an exception's frames form cycles, which hold arrays that the next row needs room for
    return rows


def _with_time(row: Row, timed: Timed, *, unchecked: bool) -> Row:
    if timed.error:
        raise timed.error
    assert timed.measurement
    status, message = "ok", "not checked, since the first entry gave no result" * (unchecked and not timed.checked)
    if timed.difference:
        status, message = "wrong", f"its result differs from the first entry's: {timed.difference}"
    return dataclasses.replace(row, status=status, message=message, runs=(Run(timed.measurement, timed.judgement),))


def _problem(error: BaseException) -> tuple[str, str]:
    if isinstance(error, Skipped):
        return "skipped", str(error)
    name = type(error).__name__
    exhausted = isinstance(error, MemoryError) or "OutOfMemory" in name or "RESOURCE_EXHAUSTED" in str(error)
    return "failed", f"{'out of memory' if exhausted else name}: {error}".removesuffix(": ")
