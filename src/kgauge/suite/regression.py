"""Whether new results are slower than old ones by more than a threshold."""

import collections
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kgauge.display.table import Table
from kgauge.errors import InputError
from kgauge.stats.runs import Ratio, has_repeats, time_ratio
from kgauge.suite.results import Results, Row, by_key

DEFAULT_NOISE = 0.02
# Each process calibrates its brackets anew, and two calibrations differ by up to this much.
CALIBRATION_NOISE_US = 0.3
# From a cold cache, where a process's arrays happen to lie moves a short kernel by up to this much more.
_PLACEMENT_NOISE_US = 0.3
_FALSE_ALARMS = 0.05  # shared among the rows
_SETTINGS = ("timer", "cache", "mode")
FAILING = ("regressed", "broken")
DOUBTFUL = ("unclear", "only old", "only new")


class Change(NamedTuple):
    label: str
    verdict: str  # "ok", "improved", or one of FAILING and DOUBTFUL
    old_us: float | None = None
    new_us: float | None = None
    ratio: Ratio | None = None
    note: str = ""


def parse_percent(text: str, option: str) -> float:
    """As a share. A bare 0.05 could mean 5% or 0.05%, so the sign is needed."""
    if not (match := re.fullmatch(r"\s*(\d{1,6}(?:\.\d*)?|\.\d+)\s*%\s*", text, re.ASCII)):
        raise InputError(f"{option} takes a percentage with its sign, such as 5% or 2.5%, not {text!r}.")
    return float(match[1]) / 100


def machine_difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    if all(old[name] == new[name] for name in ("platform", "device")):
        return None
    return f"The old results are from {old['device']}, and the new ones from {new['device']}."


def changes_between(old: Results, new: Results, threshold: float, noise: float | None) -> list[Change]:
    """Without `noise`, the spread between processes comes from repeats, or else is taken to be DEFAULT_NOISE."""
    before, after = ({k: r for k, r in by_key(side.rows).items() if r.status != "skipped"} for side in (old, new))
    shared = len(before.keys() & after.keys())
    changes = [change_of(before.get(key), row, threshold, noise, shared) for key, row in after.items()]
    return changes + [Change(row.label, "only old", _time_us(row)) for key, row in before.items() if key not in after]


def change_of(old: Row | None, new: Row, threshold: float, noise: float | None, rows: int) -> Change:
    """`rows` is how many rows are judged together: the more there are, the likelier one is to look slow by chance."""
    times = _time_us(old), _time_us(new)
    if new.status != "ok" and (old is None or old.status == "ok"):
        return Change(new.label, "broken", *times, note=f"{new.status}: {new.message}")
    if old is None:
        return Change(new.label, "only new", *times)
    if old.status != "ok":
        return Change(new.label, "unclear", *times, note=f"the old row is {old.status}, and the new one {new.status}")
    if note := _measured_differently(old, new):
        return Change(new.label, "unclear", *times, note=note)
    samples = [[run.measurement.samples_us for run in row.runs] for row in (old, new)]
    m = old.measurement
    if noise is None and not has_repeats(*samples):
        noise_us = CALIBRATION_NOISE_US / m.calls_per_sample + _PLACEMENT_NOISE_US * (m.cache == "cold")
        noise = DEFAULT_NOISE + (noise_us / m.median_us if m.bias_us else 0.0)
    rounding = m.resolution_us / m.median_us
    ratio = time_ratio(samples[0], samples[1], 1 - _FALSE_ALARMS / max(rows, 1), max(noise or 0.0, rounding))
    if ratio.low > 1 + threshold:
        verdict = "regressed"
    elif ratio.high > 1 + threshold:
        verdict = "unclear"
    else:
        verdict = "improved" if ratio.high < 1 / (1 + threshold) else "ok"
    means = [statistics.median(run.measurement.mean_us for run in row.runs) for row in (old, new)]
    uneven = all(run.measurement.slow_share for run in new.runs) and "uneven" in new.warnings
    if verdict in ("ok", "improved") and uneven and means[1] > means[0] * (1 + threshold):
        return Change(new.label, "unclear", *times, ratio, f"its calls are uneven: the mean is {means[1]:,.2f} µs")
    return Change(new.label, verdict, *times, ratio)


def _measured_differently(old: Row, new: Row) -> str | None:
    for setting in _SETTINGS:
        before, now = (sorted({getattr(run.measurement, setting) for run in row.runs}) for row in (old, new))
        if len({*before, *now}) > 1:
            return f"the {setting} was {' and '.join(before)}, and is {' and '.join(now)}"
    idle = [side for side, row in (("old", old), ("new", new)) if "no_gpu_work" in row.warnings]
    return f"the {idle[0]} row did no work on the GPU" if len(idle) == 1 and new.measurement.timer != "host" else None


def _time_us(row: Row | None) -> float | None:
    return row.measurement.median_us if row and row.status == "ok" else None


def caveats(old: Results, new: Results) -> Iterator[str]:
    """What else than the code may have changed the times."""
    for name, side in (("old", old), ("new", new)):
        if not side.complete:
            yield f"The {name} run was cut short, so rows may be missing."
        for code in ("throttled", "gpu_shared", "other_thread"):
            if count := sum(code in row.warnings for row in side.rows):
                yield f"{count} of the {name} rows carry the warning {code}."
    before = by_key(old.rows)
    pairs = [(before[k], row) for k, row in by_key(new.rows).items() if k in before and before[k].runs and row.runs]
    for setting in _SETTINGS:
        values = {(getattr(a.measurement, setting), getattr(b.measurement, setting)) for a, b in pairs}
        yield from (f"The {setting}s differ: {a} before, {b} now." for a, b in sorted(values) if a != b)
    if (a := old.environment.get("driver")) != (b := new.environment.get("driver")):
        yield f"The drivers differ: {a} before, {b} now."


_COLUMNS = ("row", "old µs", "new µs", "change", "interval", "verdict", "note")
_ORDER = (*FAILING, *DOUBTFUL, "improved", "ok")
_MAX_NOTE = 120


def _cells(changes: Sequence[Change]) -> Iterator[list[str]]:
    for change in sorted(changes, key=lambda change: _ORDER.index(change.verdict)):
        times = ["" if time is None else f"{time:,.2f}" for time in (change.old_us, change.new_us)]
        ratio = change.ratio
        shift = [f"{ratio.value - 1:+.1%}", f"{ratio.low - 1:+.1%} to {ratio.high - 1:+.1%}"] if ratio else ["", ""]
        yield [change.label, *times, *shift, change.verdict, change.note[:_MAX_NOTE]]


def tally(changes: Sequence[Change]) -> str:
    counts = collections.Counter(change.verdict for change in changes)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in _ORDER if counts[verdict])


def change_table(changes: Sequence[Change]) -> Table:
    return Table(_COLUMNS, list(_cells(changes)), range(1, 5))
