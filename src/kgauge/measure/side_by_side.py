"""Checks and times named callables side by side. One that fails costs only its own result."""

import dataclasses
import functools
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kgauge.errors import InputError
from kgauge.measure.bench import all_tight, draw_until
from kgauge.measure.measurement import Measurement
from kgauge.measure.options import Options
from kgauge.measure.sampler.sampler import Sampler
from kgauge.measure.sampler.series import Series
from kgauge.measure.work import bind, check_arguments, finished
from kgauge.runtime.platform import Platform
from kgauge.stats.sequential import fewest_values
from kgauge.stats.verdicts import Judgement, judge
from kgauge.verify.checker import Checker
from kgauge.verify.tolerances import Check
from kgauge.verify.workspace import Roles, Workspace

_FALSE_VERDICTS = 0.05  # shared among the candidates
_BUDGETS = 4  # a verdict takes more samples than a median
BASELINE = Judgement(1.0, 1.0, 1.0, "same")


@dataclasses.dataclass
class Timed:
    error: Exception | None = None
    difference: str | None = None  # how its result differs from the baseline's
    checked: bool = False
    measurement: Measurement | None = None
    judgement: Judgement | None = None  # None if it failed, or the baseline did

    def fail(self, error: Exception) -> None:
        traceback.clear_frames(error.__traceback__)  # their arrays may be what filled the memory
        self.error = error


def run_side_by_side(
    callables: Mapping[str, Callable[..., Any]],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    options: Options,
    check: Check | None,
    *,
    raising: bool,
) -> dict[str, Timed]:
    """The first callable is the baseline. With `raising`, the first failure ends it all."""
    outcomes = {name: Timed() for name in callables}
    baseline, confidence = next(iter(callables)), 1 - _FALSE_VERDICTS / max(len(callables) - 1, 1)

    def attempt(name: str, step: Callable[[], Any]) -> Any:
        if outcomes[name].error is None:
            try:
                return step()
            except Exception as error:
                if raising:
                    error.add_note(f"while comparing {name!r}")
                    raise
                outcomes[name].fail(error)
        return None

    with Sampler(options, (args, kwargs)) as sampler:
        if check is not None and len(callables) > 1:
            difference = attempt(baseline, lambda: _checking(args, kwargs, check, options.setup, sampler.platform))
            for name, fn in callables.items():
                if not outcomes[baseline].error:
                    outcomes[name].difference = attempt(name, functools.partial(difference, fn))
                    outcomes[name].checked = True
            del difference
        added = {
            name: attempt(name, functools.partial(sampler.add, fn, args, kwargs)) for name, fn in callables.items()
        }
        entries: dict[str, Series] = {name: entry for name, entry in added.items() if entry is not None}

        def judged(entry: Series) -> Judgement | None:
            first = entries.get(baseline)
            if first is None or first.error:
                return None
            return BASELINE if entry is first else _judgement(first, entry, confidence)

        def decided(live: Sequence[Series]) -> bool:
            return all_tight(live) and all(j is None or j.verdict != "unclear" for j in map(judged, live))

        if len(entries) > 1 and options.max_time_s is None:  # however slow the calls, a verdict must be possible
            first_count = fewest_values(confidence)
            draw_until(sampler, list(entries.values()), decided, budgets=_BUDGETS, first_count=first_count)
        else:
            draw_until(sampler, list(entries.values()), decided)
        for name, entry in entries.items():
            outcomes[name].measurement = attempt(name, functools.partial(sampler.measurement, entry))
            outcomes[name].judgement = None if entry.error else judged(entry)
    return outcomes


def _checking(
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    check: Check,
    setup: Callable[[], Any] | None,
    platform: Platform,
) -> Callable[[Callable[..., Any]], str | None]:
    """Gives a function that says how a callable's outcome differs from that of the first one that it was given."""

    def alone(work: Callable[[], Any]) -> Any:
        platform.synchronize()  # the work may use another stream than the one that its arguments were reset on
        return finished(platform, work)

    def difference(fn: Callable[..., Any]) -> str | None:
        run = functools.partial(alone, bind(fn, args, kwargs))
        try:
            if checker.is_ready:
                why = checker.verdict(run)
                return why and why + "; but the baseline does not repeat its own result either" * (not checker.repeats)
            checker.learn(run)
        finally:
            alone(workspace.restore_all)
        if checker.sees_nothing:
            raise InputError(
                "There is nothing to check: the baseline returns no value and changes no array in args. "
                "Return its result, or pass its output array in args."
            )
        return None

    check_arguments(args, kwargs)
    prepare = setup and functools.partial(alone, setup)
    alone(setup or (lambda: None))
    workspace = Workspace({"args": args, "kwargs": kwargs}, Roles(), prepare, on_device=True)
    checker = Checker(workspace, check, same_writes=False)
    return difference


def _judgement(baseline: Series, candidate: Series, confidence: float) -> Judgement:
    resolution_us = max(baseline.resolution_us, candidate.resolution_us)
    judgement = judge(baseline.samples_us, candidate.samples_us, confidence, resolution_us)
    # Times at the timer's floor are upper bounds, which can show a difference but never equality.
    if judgement.verdict == "same" and (baseline.at_floor or candidate.at_floor):
        return judgement._replace(verdict="unclear")
    return judgement
