"""Checks and times named callables side by side. One that fails costs only its own result."""

import dataclasses
import functools
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kgauge.errors import InputError
from kgauge.measure.bench import all_tight, draw_until
from kgauge.measure.measurement import Measurement, MeasurementWarning
from kgauge.measure.options import Options
from kgauge.measure.sampler.sampler import Sampler
from kgauge.measure.sampler.series import Series
from kgauge.measure.work import bind, check_arguments, finished
from kgauge.stats.sequential import fewest_values
from kgauge.stats.uneven import means_contradict
from kgauge.stats.verdicts import Judgement, judge
from kgauge.verify.elements import load_kernels
from kgauge.verify.outcomes import OutcomeChecker
from kgauge.verify.tolerances import CheckOption
from kgauge.verify.workspace import Roles, Workspace

_FALSE_VERDICTS = 0.05  # shared among the candidates
_BUDGETS = 4  # a verdict takes more samples than a median
BASELINE = Judgement(1.0, 1.0, 1.0, "same")
DOUBTS = WRITES_DIFFER, IGNORES_INPUTS = "writes_differ", "ignores_inputs"
"""The warnings about an entry that has passed the check, and may still not be doing the baseline's job."""


@dataclasses.dataclass
class Timed:
    error: Exception | None = None
    difference: str | None = None  # how its result differs from the baseline's
    checked: bool = False
    doubts: dict[str, str] = dataclasses.field(default_factory=dict)
    measurement: Measurement | None = None
    judgement: Judgement | None = None  # None if it or the baseline failed, or only one of them used the GPU

    def fail(self, error: Exception) -> None:
        traceback.clear_frames(error.__traceback__)  # their arrays may be what filled the memory
        self.error = error


def run_side_by_side(
    callables: Mapping[str, Callable[..., Any]],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    options: Options,
    check: CheckOption,
    *,
    raising: bool,
    group: Any = None,
) -> dict[str, Timed]:
    """The first callable is the baseline. With `raising`, the first failure ends it all."""
    outcomes = {name: Timed() for name in callables}
    baseline, confidence = next(iter(callables)), 1 - _FALSE_VERDICTS / max(len(callables) - 1, 1)

    def attempt(name: str, step: Callable[..., Any], *arguments: Any) -> Any:
        if outcomes[name].error is None:
            try:
                return step(*arguments)
            except Exception as error:
                if raising:
                    error.add_note(f"while comparing {name!r}")
                    raise
                outcomes[name].fail(error)
        return None

    with Sampler(options, (args, kwargs), group=group) as sampler:
        checks: Any = None
        if callable(check) and len(callables) > 1:
            checks = attempt(baseline, _Checks, callables[baseline], args, kwargs, check, sampler)
        for name in list(callables)[1:] if checks else ():
            attempt(name, checks.before_timing, callables[name], outcomes[name])
        added = {name: attempt(name, sampler.add, fn, args, kwargs) for name, fn in callables.items()}
        entries: dict[str, Series] = {name: entry for name, entry in added.items() if entry is not None}

        def judged(entry: Series) -> Judgement | None:
            first = entries.get(baseline)
            if first is None or first.error:
                return None
            return BASELINE if entry is first else _judgement(first, entry, confidence, sampler)

        def decided(live: Sequence[Series]) -> bool:
            return all_tight(live) and all(j is None or j.verdict != "unclear" for j in map(judged, live))

        if len(entries) > 1 and options.max_time_s is None:  # however slow the calls, a verdict must be possible
            first_count = fewest_values(confidence)
            draw_until(sampler, list(entries.values()), decided, budgets=_BUDGETS, first_count=first_count)
        else:
            draw_until(sampler, list(entries.values()), decided)
        for name, entry in entries.items():
            outcomes[name].measurement = attempt(name, sampler.measurement, entry)
            outcomes[name].judgement = None if entry.error else judged(entry)
            sampler.release(entry)
        for name in entries if checks and not outcomes[baseline].error else ():
            attempt(name, checks.after_timing, callables[name], outcomes[name], name == baseline)
    return outcomes


class _Checks:
    """Holds entries to the baseline's outcome. Every step leaves the arguments as they were at the start."""

    def __init__(
        self,
        baseline: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        check: CheckOption,
        sampler: Sampler,
    ) -> None:
        check_arguments(args, kwargs)
        platform, setup, self._ranks = sampler.platform, sampler.options.setup, sampler.ranks

        def alone(work: Callable[[], Any]) -> Any:
            platform.synchronize()  # the work may use another stream than the one that its arguments were reset on
            return finished(platform, work)

        def run_of(fn: Callable[..., Any]) -> Callable[[], Any]:
            return functools.partial(sampler.ranks.together, lambda: alone(bind(fn, args, kwargs)))

        self._run_of = run_of
        alone(setup or (lambda: None))
        prepare = setup and functools.partial(alone, setup)
        if not platform.simulated:
            load_kernels(platform.device)
        workspace = Workspace({"args": args, "kwargs": kwargs}, Roles(), prepare, on_device=True)
        self._restore = functools.partial(alone, workspace.restore_all)
        run = self._run_of(baseline)
        self._checker = OutcomeChecker(workspace, check, run, in_step=self._ranks.in_step)
        self._tidily(self._checker.learn, run)
        if all(self._ranks.gather(self._checker.sees_nothing)):
            raise InputError(
                "There is nothing to check: the baseline returns no value and changes no array in args. "
                "Return its result, or pass its output array in args."
            )
        self._repeats = all(self._ranks.gather(self._checker.repeats))

    def before_timing(self, fn: Callable[..., Any], outcome: Timed) -> None:
        self._examine(fn, outcome)
        if outcome.difference and not self._repeats:
            outcome.difference += "; but the baseline does not repeat its own result either"

    def after_timing(self, fn: Callable[..., Any], outcome: Timed, is_baseline: bool) -> None:
        self._restore()
        if not outcome.difference and self._repeats:
            self._examine(fn, outcome)
            if outcome.difference:
                outcome.difference = f"it was right at first, but after timing {outcome.difference}"
            elif not is_baseline:
                why = self._ranks.first_reason(self._tidily(self._checker.ignored_inputs, self._run_of(fn)))
                if why:
                    outcome.doubts[IGNORES_INPUTS] = f"It did not follow a change of the values in args: {why}."
        if (m := outcome.measurement) and not outcome.difference:
            doubts = map(MeasurementWarning._make, outcome.doubts.items())
            outcome.measurement = dataclasses.replace(m, warnings=(*doubts, *m.warnings))

    def _examine(self, fn: Callable[..., Any], outcome: Timed) -> None:
        why, arrays = self._tidily(self._checker.examine, self._run_of(fn))
        outcome.difference, outcome.checked = self._ranks.first_reason(why), True
        if how := self._ranks.first_reason(arrays and f"it leaves other values in {', '.join(arrays)}"):
            outcome.doubts[WRITES_DIFFER] = f"Its result is right, but {how} than the baseline does."

    def _tidily(self, step: Callable[[Any], Any], run: Callable[[], Any]) -> Any:
        try:
            return self._ranks.together(lambda: step(run))
        finally:
            self._restore()


def _judgement(baseline: Series, candidate: Series, confidence: float, sampler: Sampler) -> Judgement | None:
    if baseline.is_idle != candidate.is_idle and not sampler.platform.simulated:
        return None
    resolution_us = max(baseline.resolution_us, candidate.resolution_us)
    judgement = judge(baseline.samples_us, candidate.samples_us, confidence, resolution_us)
    # Times at the timer's floor are upper bounds, which can show a difference but never equality.
    bounds_only = judgement.verdict == "same" and (baseline.at_floor or candidate.at_floor)
    beyond_chance = 3 if sampler.timer == "host" else 2
    if bounds_only or means_contradict(judgement.verdict, baseline.samples_us, candidate.samples_us, beyond_chance):
        return judgement._replace(verdict="unclear")
    return judgement
