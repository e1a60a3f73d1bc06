"""Benchmark results as JSON and CSV."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kgauge.measure.rows import Row
from kgauge.runtime.storage import write_atomically


def write_json(path: Path, rows: Sequence[Row], ran_on: str) -> None:
    document = {"format": "kgauge-results", "version": 1, "device": ran_on, "rows": [_fields(row) for row in rows]}
    write_atomically(path, json.dumps(document, indent=1, default=str).encode())


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    text = io.StringIO()
    columns = ["benchmark", "parameters", "entry", "status", "message", "platform", "timer", "median_us", "nbytes"]
    writer = csv.DictWriter(text, columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(_fields(row) | {"parameters": json.dumps(row.parameters, default=str)} for row in rows)
    write_atomically(path, text.getvalue().encode())


def _fields(row: Row) -> dict[str, Any]:
    fields = {name: value for name, value in vars(row).items() if name != "measurement"}
    if m := row.measurement:
        fields |= vars(m) | {"median_us": m.median_us, "ci_us": m.ci_us}
    return fields
