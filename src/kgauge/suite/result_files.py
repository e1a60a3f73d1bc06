"""Benchmark results as JSON and CSV."""

import csv
import dataclasses
import io
import json
import math
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from kgauge.errors import InputError
from kgauge.measure.measurement import Measurement, MeasurementWarning
from kgauge.stats.verdicts import Judgement
from kgauge.storage.formats import Format
from kgauge.suite.results import Results, Row, Run, Scalar

RESULTS = Format("kgauge-results", 1, "Write it again with kgauge bench --json.")
_CSV_FROM_MEASUREMENT = ("host_us", "bytes_per_s", "flops_per_s", "timer", "cache", "mode", "platform", "device")

# Bounded, so that no ratio of two stored numbers overflows.
_Amount = Annotated[float, Meta(ge=0, le=1e24)]
_Positive = Annotated[float, Meta(ge=1e-9, le=1e24)]


class _StoredWarning(Struct):
    code: str
    message: str


class _Judged(Struct, kw_only=True):
    speedup: _Positive | None = None
    speedup_ci: tuple[_Amount, _Amount | None] = (0.0, None)
    verdict: str = "unclear"


_STORED_AS: dict[Any, Any] = {  # by a field's name, else by its type
    "samples_us": Annotated[tuple[_Positive, ...], Meta(min_length=1)],
    "raw_samples_us": Annotated[tuple[_Amount, ...], Meta(min_length=1)],
    "bias_us": Annotated[float, Meta(ge=-1e24, le=1e24)],
    "warnings": list[_StoredWarning],
    "kernels_us": dict[str, _Amount],
    int: Annotated[int, Meta(ge=1, le=1 << 62)],
    float: _Amount,
    float | None: _Amount | None,
}
_RUN_FIELDS: list[Any] = [
    (field.name, _STORED_AS.get(field.name, _STORED_AS.get(field.type, field.type)), *[None] * (field.default is None))
    for field in dataclasses.fields(Measurement)
]
_StoredRun: Any = msgspec.defstruct("_StoredRun", _RUN_FIELDS, bases=(_Judged,), kw_only=True)


def _run(stored: Any) -> Run:
    fields = {name: getattr(stored, name) for name, *_ in _RUN_FIELDS}
    fields["warnings"] = tuple(MeasurementWarning(each.code, each.message) for each in stored.warnings)
    low, high = stored.speedup_ci
    return Run(
        Measurement(**fields), stored.speedup and Judgement(stored.speedup, low, high or math.inf, stored.verdict)
    )


class _StoredRow(Struct):
    benchmark: str
    parameters: dict[str, Scalar]
    entry: str
    status: Literal["skipped", "ok", "wrong", "failed"]
    message: str
    runs: list[_StoredRun]

    def __post_init__(self) -> None:
        if self.status == "ok" and not self.runs:
            raise ValueError('"runs" is empty')


class _StoredResults(Struct):
    environment: dict[str, Any]
    rows: list[_StoredRow]
    complete: bool

    def __post_init__(self) -> None:
        if not all(isinstance(self.environment.get(name), str) for name in ("platform", "device")):
            raise ValueError('"environment" lacks its "platform" or its "device"')

    def results(self) -> Results:
        rows = [
            Row(r.benchmark, r.parameters, r.entry, r.status, r.message, tuple(map(_run, r.runs))) for r in self.rows
        ]
        return Results(self.environment, rows, self.complete)


def read_results(path: Path) -> Results:
    try:
        return RESULTS.read(path, _StoredResults).results()
    except FileNotFoundError:
        raise InputError(f"Cannot read {path}: it does not exist.") from None


def from_json(data: bytes | str, source: str) -> Results:
    return RESULTS.parse(data, source, _StoredResults).results()


def to_json(results: Results) -> str:
    """One line for each row."""
    head = RESULTS.dumps(complete=results.complete, environment=results.environment).removesuffix("\n}\n")
    rows = ",\n".join(f"  {json.dumps(_row_fields(row), allow_nan=False)}" for row in results.rows)
    return f'{head},\n "rows": [\n{rows}\n ]\n}}\n'


def _row_fields(row: Row) -> dict[str, Any]:
    fields = row.head()
    if row.runs:
        fields |= {"median_us": row.measurement.median_us, "ci_us": row.ci_us, **_judgement_fields(row.judgement)}
    return fields | {"runs": [_run_fields(run) for run in row.runs]}


def _judgement_fields(judgement: Judgement | None) -> dict[str, Any]:
    if judgement is None:
        return {}
    speedup, low, high, verdict = judgement
    return {"speedup": speedup, "speedup_ci": [low, high if math.isfinite(high) else None], "verdict": verdict}


def _run_fields(run: Run) -> dict[str, Any]:
    fields = dict(vars(run.measurement), warnings=[warning._asdict() for warning in run.measurement.warnings])
    for name in ("samples_us", "raw_samples_us"):
        fields[name] = [float(f"{sample:.9g}") for sample in fields.pop(name)]
    return _judgement_fields(run.judgement) | fields


def to_csv(results: Results) -> str:
    names = list(dict.fromkeys(name for row in results.rows for name in row.parameters))
    figures = ["median_us", "ci_low_us", "ci_high_us", "speedup", "verdict", *_CSV_FROM_MEASUREMENT, "warnings"]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["benchmark", *(f"param_{name}" for name in names), "entry", "status", *figures, "message"])
    for row in results.rows:
        values: list[Any] = [None] * len(figures)
        if row.runs:
            m, judgement = row.measurement, row.judgement if row.status == "ok" else None
            values = [m.median_us, *row.ci_us, judgement and judgement.speedup, judgement and judgement.verdict]
            values += [*(getattr(m, name) for name in _CSV_FROM_MEASUREMENT), " ".join(row.warnings)]
        cells = [row.benchmark, *map(row.parameters.get, names), row.entry, row.status, *values, row.message]
        writer.writerow(map(_inert, cells))
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
