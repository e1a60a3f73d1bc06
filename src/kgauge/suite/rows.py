"""Times the entries of one benchmark point. A failure costs one row, never the run."""

import dataclasses
import gc

from kgauge.errors import SetupError
from kgauge.measure.options import Options
from kgauge.measure.side_by_side import Timed, run_side_by_side
from kgauge.suite.benchmark_file import BenchmarkPoint
from kgauge.suite.case import Skipped
from kgauge.suite.results import Row, Run, scalar


def run_point(point: BenchmarkPoint, options: Options) -> list[Row]:
    """Raises SetupError alone: what the machine lacks would fail every row alike."""
    parameters = {str(name): scalar(value) for name, value in point.parameters.items()}
    try:
        case = point.build()
        options = dataclasses.replace(options, setup=case.setup, nbytes=case.nbytes, flops=case.flops)
        outcomes = run_side_by_side(case._named(), case.args, case.kwargs, options, case.check, raising=False)
        rows = [
            Row(point.benchmark, parameters, name, *_status(outcome, unchecked=bool(case.check and index)))
            for index, (name, outcome) in enumerate(outcomes.items())
        ]
        del case, outcomes
    except (Exception, SystemExit) as error:
        rows = [Row(point.benchmark, parameters, "", *problem(error))]
    if any(row.status == "failed" for row in rows):
        gc.collect()  # an exception's frames form cycles, which hold arrays that the next row needs room for
    return rows


def _status(outcome: Timed, *, unchecked: bool) -> tuple[str, str, tuple[Run, ...]]:
    if outcome.error:
        return *problem(outcome.error), ()
    assert outcome.measurement
    runs = (Run(outcome.measurement, outcome.judgement),)
    if outcome.difference:
        return "wrong", f"its result differs from the first entry's: {outcome.difference}", runs
    return "ok", "not checked, since the first entry gave no result" if unchecked and not outcome.checked else "", runs


def problem(error: BaseException) -> tuple[str, str]:
    """The status and the message of a row that raised `error`."""
    if isinstance(error, SetupError):
        raise error
    if isinstance(error, Skipped):
        return "skipped", str(error)
    name = type(error).__name__
    exhausted = isinstance(error, MemoryError) or "OutOfMemory" in name or "RESOURCE_EXHAUSTED" in str(error)
    return "failed", f"{'out of memory' if exhausted else name}: {error}".removesuffix(": ")
