"""The results of a benchmark file: its rows, and the machine that they came from."""

import collections
import dataclasses
import datetime
import importlib.metadata
import math
import platform as host
import re
import statistics
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kgauge import __version__
from kgauge.measure.measurement import Measurement
from kgauge.runtime import nvml
from kgauge.runtime.platform import Platform
from kgauge.stats.verdicts import Judgement

STATUSES = ("skipped", "ok", "wrong", "failed")  # from the best to the worst
_FRAMEWORKS = ("numpy", "torch", "triton", "cupy", "jax")

Scalar = str | int | float | bool | None


class Run(NamedTuple):
    """One process's timing of a row."""

    measurement: Measurement
    judgement: Judgement | None = None  # against the first entry


@dataclasses.dataclass(frozen=True)
class Row:
    benchmark: str
    parameters: Mapping[str, Scalar]
    entry: str
    status: str
    message: str = ""
    runs: tuple[Run, ...] = ()

    def head(self) -> dict[str, Any]:
        """The fields that start a row in every file."""
        return {name: getattr(self, name) for name in ("benchmark", "parameters", "entry", "status", "message")}

    @property
    def point_label(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.parameters.items())

    @property
    def label(self) -> str:
        point = f"{self.benchmark}[{self.point_label}]" if self.parameters else self.benchmark
        return f"{point} / {self.entry}" if self.entry else point

    @property
    def measurement(self) -> Measurement:
        """That of the run in the middle."""
        ordered = sorted((run.measurement for run in self.runs), key=lambda m: m.median_us)
        return ordered[(len(ordered) - 1) // 2]

    @property
    def ci_us(self) -> tuple[float, float]:
        """It covers the interval of every run."""
        lows, highs = zip(*(run.measurement.ci_us for run in self.runs), strict=True)
        return min(lows), max(highs)

    @property
    def judgement(self) -> Judgement | None:
        """Several runs give a verdict only if they all agree."""
        found = [run.judgement for run in self.runs if run.judgement]
        if not found:
            return None
        speedups, lows, highs, verdicts = zip(*found, strict=True)
        verdict = verdicts[0] if len(set(verdicts)) == 1 else "unclear"
        return Judgement(statistics.median(speedups), min(lows), max(highs), verdict)

    @property
    def warnings(self) -> dict[str, str]:
        return dict(warning for run in self.runs for warning in run.measurement.warnings)


@dataclasses.dataclass(frozen=True)
class Results:
    environment: Mapping[str, Any]
    rows: Sequence[Row]
    complete: bool = True  # False if the run was cut short


def scalar(value: Any) -> Scalar:
    """A parameter as it is stored. It names the row, so it must read the same in another process."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value)):
        return value  # type: ignore[no-any-return]
    return re.sub(r" at 0x[0-9a-f]+", "", str(getattr(value, "__name__", value)))


def by_key(rows: Sequence[Row]) -> dict[Any, Row]:
    """Rows by what makes them the same row in another file. Rows that look alike pair up in order."""
    seen: collections.Counter[Any] = collections.Counter()
    keyed = {}
    for row in rows:
        key = row.benchmark, frozenset(row.parameters.items()), row.entry
        keyed[key, seen[key]] = row
        seen[key] += 1
    return keyed


def merged(repeats: Sequence[Results]) -> Results:
    """The results of several processes as one. A row takes its worst status."""
    groups = collections.defaultdict(list)
    for results in repeats:
        for key, row in by_key(results.rows).items():
            groups[key].append(row)
    rows = [
        dataclasses.replace(
            max(group, key=lambda row: STATUSES.index(row.status)), runs=tuple(run for row in group for run in row.runs)
        )
        for group in groups.values()
    ]
    return Results(repeats[0].environment, rows, all(results.complete for results in repeats))


def environment_of(platform: Platform) -> dict[str, Any]:
    on_gpu = not platform.simulated
    loaded = {name: str(getattr(sys.modules[name], "__version__", "")) for name in _FRAMEWORKS if sys.modules.get(name)}
    return {
        "platform": platform.name,
        "device": platform.description,
        "driver": nvml.driver_version() if on_gpu else None,
        "clocks": nvml.monitor_of(platform).clocks() if on_gpu else {},
        "versions": {
            "kgauge": __version__,
            "python": host.python_version(),
            "cuda-bindings": importlib.metadata.version("cuda-bindings"),
            **loaded,
        },
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
    }
