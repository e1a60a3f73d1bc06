"""`compare`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from kgauge.errors import InputError
from kgauge.measure.measurement import Measurement
from kgauge.measure.options import options_from
from kgauge.measure.side_by_side import run_side_by_side
from kgauge.runtime import plugins
from kgauge.verify.tolerances import Check


@dataclasses.dataclass(frozen=True)
class Compared:
    """One entry against the baseline. A speed-up above 1 means that it takes less time."""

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
        first, width = self[self.baseline].measurement, max(len(str(name)) for name in self)
        lines = [f"{first.timer}, {first.cache}, on {first.device}"]
        for name, entry in self.items():
            (low, high), m = entry.speedup_ci, entry.measurement
            against = f"{entry.speedup:.3f}× ({low:.3f} to {high:.3f}) {entry.verdict}"
            against = f"wrong: {entry.difference}" if entry.verdict == "wrong" else against
            codes = f"  [{', '.join(warning.code for warning in m.warnings)}]" if m.warnings else ""
            time = f"{'<' * m.below_floor}{m.median_us:,.2f}"
            lines.append(f"{name!s:{width}} {time:>10} µs  {'baseline' if name == self.baseline else against}{codes}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return str(plugins.load("view.notebook")(self))


def compare(
    entries: Mapping[str, Callable[..., Any]],
    args: Sequence[Any] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    check: Check | None = None,
    **options: Any,
) -> Comparison:
    """Time the entries in turn on the same arguments, and judge each against the first. It takes `bench`'s options.

    With `check`, such as `kg.close()`, an entry whose result differs from the first one's is "wrong".
    """
    if not isinstance(entries, Mapping) or len(entries) < 2:
        raise InputError('kg.compare takes a dict of two or more callables, such as {"old": f, "new": g}.')
    if check is not None and not callable(check):
        raise InputError(f"check must be kg.close() or a function of two results, but is {check!r:.80}.")
    compared = {}
    for name, outcome in run_side_by_side(entries, args, kwargs, options_from(options), check, raising=True).items():
        assert outcome.measurement and outcome.judgement
        speedup, low, high, verdict = outcome.judgement
        verdict = "wrong" if outcome.difference else verdict
        compared[name] = Compared(outcome.measurement, speedup, (low, high), verdict, outcome.difference)
    return Comparison(compared)
