"""The times of one pytest session, and the baseline that they are held to."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kgauge.display.table import one_line
from kgauge.measure.measurement import Measurement
from kgauge.runtime.selection import default_platform
from kgauge.storage.atomic import check_writable, write_output
from kgauge.suite import regression
from kgauge.suite.result_files import from_json, read_results, to_json
from kgauge.suite.results import Results, Row, Run, by_key, environment_of


class Ledger:
    def __init__(self, save: Path | None, baseline: Path | None, fail_above: str, noise: str | None) -> None:
        self._threshold = regression.parse_percent(fail_above, "--kgauge-fail-above")
        self._noise = None if noise is None else regression.parse_percent(noise, "--kgauge-noise")
        check_writable(save)
        self._save, self._saved = save, read_results(save) if save and save.exists() else None
        self._baseline = read_results(baseline) if baseline else None
        self._old = {(row.benchmark, row.entry): row for row in (self._baseline.rows if self._baseline else ())}
        self._environment: dict[str, Any] = {}
        self._rows: list[Row] = []

    def record(self, test: str, entry: str, measurement: Measurement) -> str | None:
        """Why the test must fail, if it must."""
        self._environment = self._environment or environment_of(default_platform())
        self._environment |= {"platform": measurement.platform, "device": measurement.device}
        row = Row(test, {}, entry, "ok", runs=(Run(measurement),))
        self._rows.append(row)
        if self._baseline is None:
            return None
        if difference := regression.machine_difference(self._baseline.environment, self._environment):
            return f"{difference} Save a baseline on this machine with --kgauge-save."
        change = self._change(row)
        return self._described(row) if change.verdict == "regressed" else None

    def hand_over(self) -> str:
        return to_json(Results(self._environment, self._rows)) if self._rows else ""

    def take_over(self, text: str) -> None:
        results = from_json(text, "A worker's results")
        self._environment = dict(results.environment)
        self._rows += results.rows

    def save(self) -> None:
        if self._save and self._rows:
            saved = self._saved
            kept = (
                saved.rows if saved and not regression.machine_difference(saved.environment, self._environment) else ()
            )
            rows = list((by_key(kept) | by_key(self._rows)).values())
            write_output(self._save, to_json(Results(self._environment, rows)).encode())

    def summary(self) -> Iterator[str]:
        if not self._rows:
            return
        yield f"On {self._environment['device']}:"
        yield from map(self._described, self._rows)
        if self._baseline:
            now = Results(self._environment, self._rows)
            yield from (one_line(f"Warning: {caveat}") for caveat in regression.caveats(self._baseline, now))
        if self._save:
            yield f"Saved to {self._save}."

    def _change(self, row: Row) -> regression.Change:
        old = self._old.get((row.benchmark, row.entry))
        return regression.change_of(old, row, self._threshold, self._noise, len(self._old))

    def _described(self, row: Row) -> str:
        text = f"{row.label}: {row.measurement.median_us:,.2f} µs"
        if self._baseline:
            change = self._change(row)
            text += f", {change.verdict}"
            text += f" ({change.note})" * bool(change.note)
            if ratio := change.ratio:
                interval = f"{ratio.low - 1:+.1%} to {ratio.high - 1:+.1%}"
                text += f": {ratio.value - 1:+.1%} ({interval}) from {change.old_us:,.2f} µs"
        return one_line(text + "".join(f" [{code}]" for code in row.warnings))
