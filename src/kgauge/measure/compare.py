"""`compare`."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from kgauge.display.markup import as_html
from kgauge.display.table import Parts, Table, interval_text
from kgauge.display.text import as_text
from kgauge.errors import InputError
from kgauge.measure.measurement import TIMING_COLUMNS, Measurement, conditions_text, share_notes, timing_cells
from kgauge.measure.options import Options, check_option_names
from kgauge.measure.side_by_side import run_side_by_side
from kgauge.verify.tolerances import CheckOption, refuse_bad_check


@dataclasses.dataclass(frozen=True)
class Compared:
    """One entry against the baseline. A speed-up above 1 means that it takes less time.

    It is NaN where only one of the two did any work on the GPU.
    """

    measurement: Measurement
    speedup: float
    speedup_ci: tuple[float, float]
    verdict: str  # "faster", "slower", "same", "unclear" or "wrong"
    difference: str | None = None  # why it is wrong

    @property
    def median_us(self) -> float:
        return self.measurement.median_us


class Comparison(Mapping[str, Compared]):
    """The entries by name, the baseline first."""

    def __init__(self, entries: Mapping[str, Compared]) -> None:
        self._entries = dict(entries)

    @property
    def baseline(self) -> str:
        return next(iter(self._entries))

    def __getitem__(self, name: str) -> Compared:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return as_text(self._parts())

    def _repr_html_(self) -> str:
        return as_html(self._parts())

    def _parts(self) -> Parts:
        rows, notes = [], []
        for name, entry in self.items():
            against = [f"{entry.speedup:.3f}×", interval_text(*entry.speedup_ci, digits=3), entry.verdict]
            if entry.verdict == "wrong" or math.isnan(entry.speedup):
                against = ["", "", entry.verdict]
            elif name == self.baseline:
                against = ["", "", "baseline"]
            codes = " ".join(warning.code for warning in entry.measurement.warnings)
            rows.append([name, *timing_cells(entry.measurement), *against, codes])
            notes += [f"{name}: wrong: {entry.difference}"] if entry.difference else []
            notes += [f"{name}: {code}: {message}" for code, message in entry.measurement.warnings]
        table = Table(
            ("entry", *TIMING_COLUMNS, "speed-up", "its 95% interval", "verdict", "warnings"), rows, range(1, 8)
        )
        return [
            conditions_text(self[self.baseline].measurement),
            table,
            *notes,
            *share_notes(e.measurement for e in self.values()),
        ]


def compare(
    entries: Mapping[str, Callable[..., Any]],
    args: Sequence[Any] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    check: CheckOption = None,
    group: Any = None,
    **options: Any,
) -> Comparison:
    """Time the entries in turn on the same arguments, and judge each against the first. It takes `bench`'s options.

    With `check`, such as `kg.close()`, an entry whose result differs from the first one's is "wrong".
    """
    if not isinstance(entries, Mapping) or len(entries) < 2:
        raise InputError('kg.compare takes a dict of two or more callables, such as {"old": f, "new": g}.')
    refuse_bad_check(check)
    check_option_names(options)
    compared = {}
    outcomes = run_side_by_side(entries, args, kwargs, Options(**options), check, raising=True, group=group)
    for name, outcome in outcomes.items():
        assert outcome.measurement
        speedup, low, high, verdict = outcome.judgement or (math.nan, 0.0, math.inf, "unclear")
        verdict = "wrong" if outcome.difference else verdict
        compared[name] = Compared(outcome.measurement, speedup, (low, high), verdict, outcome.difference)
    return Comparison(compared)
