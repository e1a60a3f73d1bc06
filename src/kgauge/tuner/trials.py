"""What tuning gives back."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from kgauge.display.markup import as_html
from kgauge.display.table import Table, interval_text
from kgauge.tuner.search.spaces import Space
from kgauge.tuner.values import Config, label_of, plain

STATUSES = ("ok", "wrong", "failed", "crashed", "timeout")
_CAUSES_SHOWN = 12


@dataclass(frozen=True)
class Trial:
    """One config. `status` is "ok", "wrong", "failed" (it raised), "crashed" or "timeout"; only "ok" has a time."""

    config: Config
    status: str
    median_us: float | None = None
    samples: int = 0
    message: str = ""
    _differs_in: tuple[str, ...] = field(default=(), repr=False, compare=False)  # arguments, if it is wrong
    _depends_on: dict[str, str] | None = field(default=None, repr=False, compare=False)


class Margin(NamedTuple):
    """How many times faster the winner is than `config`, with a 95% interval."""

    config: Config
    speedup: float
    speedup_ci: tuple[float, float]
    verdict: str  # "faster", "same" or "unclear"


@dataclass(frozen=True)
class TuneResult:
    """The winner of a tuning run, its margins, and every trial. Print it for a table."""

    best: Config
    median_us: float
    trials: tuple[Trial, ...]
    over_runner_up: Margin | None  # None if only one config is ok
    over_default: Margin | None  # None if the default won, or is not ok
    timer: str
    platform: str
    device: str
    elapsed_s: float
    warnings: tuple[str, ...]
    _depends_on: dict[str, str] | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        lines = [f"{label_of(self.best)}: {self.median_us:,.2f} µs on {self.device}"]
        for rival, margin in (("runner-up", self.over_runner_up), ("default", self.over_default)):
            if margin:
                lines.append(f"  {describe_margin(margin)} over the {rival}, {label_of(margin.config)}")
        lines.append(f"  {count_statuses(self.trials)} in {self.elapsed_s:.3g} s")
        return "\n".join([*lines, *(f"  warning: {warning}" for warning in self.warnings)])

    def _repr_html_(self) -> str:
        names = list(dict.fromkeys(name for trial in self.trials for name in trial.config))
        rows = [
            [
                *(trial.config.get(name, "") for name in names),
                "best" if trial.config == self.best else trial.status,
                "" if trial.median_us is None else f"{trial.median_us:,.2f}",
                trial.samples,
                trial.message,
            ]
            for trial in sorted(self.trials, key=lambda trial: (trial.config != self.best, trial.median_us or math.inf))
        ]
        caption, *notes = str(self).splitlines()
        return as_html([caption, Table((*names, "status", "median µs", "samples", "message"), rows), *notes])


def describe_margin(margin: Margin) -> str:
    return f"{margin.speedup:.2f}× ({interval_text(*margin.speedup_ci)}; {margin.verdict})"


def count_statuses(trials: Iterable[Trial]) -> str:
    statuses = [trial.status for trial in trials]
    return ", ".join(f"{statuses.count(status)} {status}" for status in STATUSES if status in statuses)


def list_causes(trials: Iterable[Trial]) -> str:
    """A line for each distinct cause, with one config that met it."""
    groups: dict[str, list[Config]] = {}
    for trial in trials:
        groups.setdefault(f"{trial.status}: {trial.message}", []).append(trial.config)
    lines = [
        f"  {label_of(configs[0])}{f' and {len(configs) - 1} more' if configs[1:] else ''}: {cause}"
        for cause, configs in groups.items()
    ]
    hidden = len(lines) - _CAUSES_SHOWN
    return "\n".join(lines[:_CAUSES_SHOWN] + [f"  and {hidden} more causes"] * (hidden > 0))


def trial_to_json(trial: Trial) -> dict[str, Any]:
    return {**vars(trial), "config": plain(trial.config)}


def trial_from_json(data: Mapping[str, Any]) -> Trial:
    """Its config is still in written form. Damaged data raises ValueError or msgspec's ValidationError."""
    trial = msgspec.convert(data, Trial)
    if trial.status not in STATUSES or (0 < (trial.median_us or 0) < math.inf) != (trial.status == "ok"):
        raise ValueError("not a trial")
    return trial


def result_to_json(result: TuneResult) -> dict[str, Any]:
    margins = {name: getattr(result, name) for name in ("over_runner_up", "over_default")}
    written = {name: margin and [plain(margin.config), *margin[1:]] for name, margin in margins.items()}
    return {**vars(result), **written, "best": plain(result.best), "trials": list(map(trial_to_json, result.trials))}


def result_from_json(data: Mapping[str, Any], space: Space) -> TuneResult:
    def config(written: Config) -> Config:
        point = space.find(written)
        return written if point is None else space.config(point)

    fields = {**data, "best": config(data["best"]), "warnings": tuple(data["warnings"])}
    fields["trials"] = tuple(Trial(**{**trial, "config": config(trial["config"])}) for trial in data["trials"])
    for name in ("over_runner_up", "over_default"):
        if margin := data[name]:
            fields[name] = Margin(config(margin[0]), margin[1], tuple(margin[2]), margin[3])
    return TuneResult(**fields)
