"""Benchmark results as JSON and CSV."""

import csv
import dataclasses
import io
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kgauge.errors import InputError, StoredDataError
from kgauge.measure.measurement import Measurement, MeasurementWarning
from kgauge.stats.verdicts import Judgement
from kgauge.suite.results import STATUSES, Results, Row, Run

FORMAT, VERSION = "kgauge-results", 1
MAX_FILE_BYTES = 1 << 30
_TEXT_FIELDS = ("timer", "timer_reason", "cache", "mode", "platform", "device")
_NUMBER_FIELDS = ("bias_us", "floor_us", "resolution_us", "host_us")
_OPTIONAL_FIELDS = ("nbytes", "flops", "peak_bytes_per_s", "peak_flops_per_s", "span_us", "busy_us")
_SMALLEST, _LARGEST = 1e-9, 1e24  # so that no ratio of two stored numbers overflows
_CSV_FROM_MEASUREMENT = ("host_us", "bytes_per_s", "flops_per_s", "timer", "cache", "mode", "platform", "device")


def to_json(results: Results) -> str:
    """One line for each row. It is ASCII, so no shell's choice of encoding can change it."""
    head = {"format": FORMAT, "version": VERSION, "complete": results.complete, "environment": results.environment}
    rows = ",\n".join(f"  {json.dumps(_row_fields(row), allow_nan=False)}" for row in results.rows)
    return f'{json.dumps(head, indent=1)[:-2]},\n "rows": [\n{rows}\n ]\n}}\n'


def _row_fields(row: Row) -> dict[str, Any]:
    fields = {name: getattr(row, name) for name in ("benchmark", "parameters", "entry", "status", "message")}
    if row.runs:
        fields |= {"median_us": row.measurement.median_us, "ci_us": row.ci_us, **_judgement_fields(row.judgement)}
    return fields | {"runs": [_run_fields(run) for run in row.runs]}


def _judgement_fields(judgement: Judgement | None) -> dict[str, Any]:
    if judgement is None:
        return {}
    speedup, low, high, verdict = judgement
    return {"speedup": speedup, "speedup_ci": [low, high if math.isfinite(high) else None], "verdict": verdict}


def _run_fields(run: Run) -> dict[str, Any]:
    fields = {field.name: getattr(run.measurement, field.name) for field in dataclasses.fields(Measurement)}
    for name in ("samples_us", "raw_samples_us"):
        fields[name] = [float(f"{sample:.9g}") for sample in fields.pop(name)]
    fields["warnings"] = [warning._asdict() for warning in run.measurement.warnings]
    return _judgement_fields(run.judgement) | fields


def read_results(path: Path) -> Results:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB, the limit for a results file.")
    return from_json(data, str(path))


def from_json(data: bytes | str, source: str) -> Results:
    """Bytes may be UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    cure = "Write it again with kgauge bench --json."
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise StoredDataError(f"{source} is not valid JSON: {error}. {cure}") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise StoredDataError(f'{source} holds no benchmark results: its "format" is not "{FORMAT}". {cure}')
    try:
        if (version := _number(document, "version", 1)) > VERSION:
            raise StoredDataError(f"{source} has format version {version:g}, and this kgauge reads {VERSION}. Upgrade.")
        environment = _get(document, "environment", dict)
        for name in ("platform", "device"):
            _get(environment, name, str)
        rows = [_row(fields, index) for index, fields in enumerate(_get(document, "rows", list))]
        return Results(environment, rows, _get(document, "complete", bool))
    except ValueError as error:
        raise StoredDataError(f"{source} is damaged: {error}. {cure}") from error


def _row(fields: Any, index: int) -> Row:
    try:
        parameters, status = _get(fields, "parameters", dict), _get(fields, "status", str)
        if status not in STATUSES:
            raise ValueError(f'"status" is {status!r:.40}')
        if any(isinstance(value, list | dict) for value in parameters.values()):
            raise ValueError("a parameter is neither a number nor a text")
        runs = tuple(map(_run, _get(fields, "runs", list)))
        if status == "ok" and not runs:
            raise ValueError('"runs" is empty')
        benchmark, entry, message = (_get(fields, name, str) for name in ("benchmark", "entry", "message"))
        return Row(benchmark, parameters, entry, status, message, runs)
    except ValueError as error:
        raise ValueError(f"in row {index + 1}, {error}") from error


def _run(fields: Any) -> Run:
    values: dict[str, Any] = {name: _get(fields, name, str) for name in _TEXT_FIELDS}
    values |= {name: _number(fields, name, -_LARGEST if name == "bias_us" else 0) for name in _NUMBER_FIELDS}
    values |= {name: _number(fields, name) for name in _OPTIONAL_FIELDS if fields.get(name) is not None}
    for name, least in (("samples_us", _SMALLEST), ("raw_samples_us", 0)):
        values[name] = tuple(_number({name: sample}, name, least) for sample in _get(fields, name, list))
        if not values[name]:
            raise ValueError(f'"{name}" is empty')
    kernels, warnings = _get(fields, "kernels_us", dict), _get(fields, "warnings", list)
    measurement = Measurement(
        calls_per_sample=int(_number(fields, "calls_per_sample", 1)),
        kernels_us={name: _number(kernels, name) for name in kernels},
        warnings=tuple(MeasurementWarning(_get(each, "code", str), _get(each, "message", str)) for each in warnings),
        **values,
    )
    if "speedup" not in fields:
        return Run(measurement)
    ends = dict(zip(("low", "high"), _get(fields, "speedup_ci", list), strict=False))
    high = math.inf if ends.get("high") is None else _number(ends, "high")
    speedup, verdict = _number(fields, "speedup", _SMALLEST), _get(fields, "verdict", str)
    return Run(measurement, Judgement(speedup, _number(ends, "low"), high, verdict))


def _get(fields: Any, name: str, kind: Any) -> Any:
    if not isinstance(fields, Mapping) or name not in fields:
        raise ValueError(f'"{name}" is missing')
    if not isinstance(fields[name], kind):
        raise ValueError(f'"{name}" holds {fields[name]!r:.40}')
    return fields[name]


def _number(fields: Any, name: str, least: float = 0) -> float:
    value = _get(fields, name, int | float)
    if isinstance(value, bool) or not least <= value <= _LARGEST:
        raise ValueError(f'"{name}" holds {value!r:.40}')
    return float(value)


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
