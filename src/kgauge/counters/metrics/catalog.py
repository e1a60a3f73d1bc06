"""A chip's metrics: what there is, what a misspelt name may have meant, and what fits one pass."""

import difflib
import fnmatch
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kgauge.counters.metrics.overview import LIVE_EXTRAS, MEANINGS, OVERVIEW
from kgauge.cupti import range_profiler
from kgauge.cupti.profiler_host import KINDS, Host, PassSchedule, name_on
from kgauge.errors import CountersError, InputError
from kgauge.runtime.cuda.platform import CudaPlatform
from kgauge.runtime.platform import Platform

MAX_METRICS = 512
_MAX_NAME = 200
_USUAL_SUB_METRICS = (".sum", ".pct", ".avg.pct_of_peak_sustained_elapsed")


class Metric(NamedTuple):
    name: str
    kind: str  # "counter", "ratio" or "throughput"
    unit: str
    description: str
    sub_metrics: tuple[str, ...]  # a full name is `name` followed by one of these


def parse_names(metrics: str | Iterable[str]) -> tuple[str, ...]:
    """Names from a list, or from one string with commas, each once."""
    given = metrics.split(",") if isinstance(metrics, str) else metrics
    names = list(given) if isinstance(given, Iterable) else []
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"Metrics are named by strings, such as {OVERVIEW[0]!r}, not by {metrics!r:.80}.")
    distinct = tuple(dict.fromkeys(name.strip() for name in names if name.strip()))
    if not 1 <= len(distinct) <= MAX_METRICS:
        raise InputError(f"Name from 1 to {MAX_METRICS} metrics, not {len(distinct)}. `kgauge metrics` lists them.")
    return distinct


class Catalog:
    def __init__(self, chip: str) -> None:
        self.chip = chip
        self._host = Host(chip)
        self._kinds = {name: kind for kind in KINDS for name in self._host.base_metrics(kind)}

    def search(self, pattern: str = "") -> list[Metric]:
        """The metrics whose name or description holds `pattern`; with * or ?, those whose name matches it."""
        if (base := self._base_of(pattern)) and base != pattern:
            return [self._describe(base)]
        wanted, every = pattern.lower(), map(self._describe, sorted(self._kinds, key=lambda name: ("." in name, name)))
        if "*" in wanted or "?" in wanted:
            return [metric for metric in every if fnmatch.fnmatchcase(metric.name.lower(), wanted)]
        return [metric for metric in every if wanted in metric.name.lower() or wanted in metric.description.lower()]

    def has(self, name: str) -> bool:
        base = self._base_of(name := name_on(self.chip, name))
        return base is not None and name[len(base) :] in self._sub_metrics(base)

    def bases(self, prefix: str) -> list[str]:
        return [name for name in self._kinds if name.startswith(prefix)]

    @functools.cached_property
    def overview(self) -> tuple[str, ...]:
        return tuple(filter(self.has, OVERVIEW))

    def overview_notes(self) -> list[str]:
        """On what this chip's overview lacks."""
        names = ", ".join(MEANINGS[metric].name for metric in OVERVIEW if metric not in self.overview)
        return [f"The {self.chip} has no counter for: {names}."] * bool(names)

    def suggest(self, name: str) -> list[str]:
        """The full names that `name` most likely stands for."""
        name = name[:_MAX_NAME].lower()
        if plain := [metric for metric, known in MEANINGS.items() if known.name.lower() == name and self.has(metric)]:
            return plain
        stem = name.partition(".")[0]
        base = self._base_of(name)
        bases = [base] if base else difflib.get_close_matches(stem, self._kinds, 3, 0.7)
        suffix, found = name[len(base or stem) :], []
        for near in bases:
            subs = self._sub_metrics(near)
            usual: list[str] = [sub for sub in _USUAL_SUB_METRICS if sub in subs]
            if self._kinds[near] == "throughput":
                usual.append(".avg.pct_of_peak_sustained_active")
            likely = difflib.get_close_matches(suffix, subs, 3, 0.6) or usual
            found += [near + sub for sub in likely[: 3 if base else 1]]
        return found

    def schedule(self, metrics: Sequence[str]) -> PassSchedule:
        for name in metrics:
            if not self.has(name):
                fault = "needs a sub-metric" if name in self._kinds else f"does not exist on the {self.chip}"
                guess = f" Did you mean {' or '.join(near)}?" if (near := self.suggest(name)) else ""
                raise InputError(
                    f"The metric {name[:_MAX_NAME]!r} {fault}.{guess} "
                    f"`kgauge metrics --chip {self.chip} PATTERN` lists the metrics and their sub-metrics."
                )
        return _schedule(self.chip, tuple(metrics))

    def one_pass_subset(self, metrics: Iterable[str]) -> tuple[str, ...]:
        """Take each metric in turn, if it fits one pass with those already taken."""
        taken: tuple[str, ...] = ()
        for name in metrics:
            if self.has(name) and PassSchedule(self.chip, (*taken, name)).passes == 1:
                taken += (name,)
        return taken

    @functools.cached_property
    def live_set(self) -> tuple[str, ...]:
        return self.one_pass_subset((*OVERVIEW, *LIVE_EXTRAS))

    def _base_of(self, name: str) -> str | None:
        # Some base names hold dots themselves.
        parts = name[:_MAX_NAME].split(".")
        prefixes = (".".join(parts[:count]) for count in range(len(parts), 0, -1))
        return next((prefix for prefix in prefixes if prefix in self._kinds), None)

    def _sub_metrics(self, base: str) -> list[str]:
        return self._host.sub_metrics(base, self._kinds[base])

    def _describe(self, base: str) -> Metric:
        found = self._host.properties(base, self._kinds[base])
        return Metric(base, self._kinds[base], found.unit, found.description, tuple(self._sub_metrics(base)))


@functools.lru_cache(maxsize=8)
def catalog_of(chip: str) -> Catalog:
    return Catalog(chip)


@functools.lru_cache(maxsize=16)
def _schedule(chip: str, metrics: tuple[str, ...]) -> PassSchedule:
    return PassSchedule(chip, metrics)


def gpu_with_counters(platform: Platform) -> tuple[CudaPlatform, Catalog]:
    if not isinstance(platform, CudaPlatform):
        raise CountersError(
            "Hardware counters need an NVIDIA GPU, and the sim platform has none. "
            "Run this on a GPU. Without one, `kgauge metrics --chip GH100` still lists metrics and counts passes."
        )
    return platform, catalog_of(range_profiler.chip_of(platform.device))
