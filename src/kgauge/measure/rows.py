"""Times the entries of one benchmark point. A failure costs one row, never the run."""

from dataclasses import dataclass
from typing import Any

from kgauge.errors import SetupError
from kgauge.measure.benchmark_file import BenchmarkPoint
from kgauge.measure.benchmarks import Skipped
from kgauge.measure.measurement import Measurement
from kgauge.measure.sampling import bench


@dataclass(frozen=True)
class Row:
    benchmark: str
    parameters: dict[str, Any]
    entry: str
    status: str  # "ok", "wrong", "failed" or "skipped"
    message: str = ""
    measurement: Measurement | None = None
    nbytes: float | None = None


def run_point(point: BenchmarkPoint, timer: str) -> list[Row]:
    def problem(entry: str, error: Exception) -> Row:
        if isinstance(error, SetupError):
            raise error
        if isinstance(error, Skipped):
            return Row(point.benchmark, point.parameters, entry, "skipped", str(error))
        return Row(point.benchmark, point.parameters, entry, "failed", f"{type(error).__name__}: {error}")

    try:
        case = point.build()
    except Exception as error:
        return [problem("", error)]
    rows: list[Row] = []
    results: list[Any] = []
    for name, entry in case._named().items():
        try:
            if case.check:
                results[1:] = [entry(*case.args, **case.kwargs)]
            right = not case.check or case.check(results[-1], results[0])
            timing = bench(entry, case.args, kwargs=case.kwargs, timer=timer, setup=case.setup)
            status, message = ("ok", "") if right else ("wrong", "its result differs from the first entry's")
            rows.append(Row(point.benchmark, point.parameters, name, status, message, timing, case.nbytes))
        except Exception as error:
            rows.append(problem(name, error))
    return rows
