"""Builds, checks and times candidates in this process. Every executor runs one of these somewhere."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kgauge import settings
from kgauge.errors import DeviceError, KgaugeError, TuneError
from kgauge.measure.elements import load_kernels
from kgauge.measure.entry import Entry
from kgauge.measure.options import Options
from kgauge.measure.sampler import Sampler
from kgauge.measure.snapshots import fill
from kgauge.measure.work import settle
from kgauge.runtime.arrays import HOST
from kgauge.runtime.libraries import view_of
from kgauge.runtime.platform import Platform
from kgauge.runtime.selection import default_platform, platform_on
from kgauge.tuner.arguments import arrays_by_name, keywords_for
from kgauge.tuner.judging import Judge
from kgauge.tuner.racing import Drawn, may_win
from kgauge.tuner.trials import Trial
from kgauge.tuner.tunables import Tunable
from kgauge.tuner.values import Config, text_of
from kgauge.tuner.workspace import Slot, Workspace

_LONG_US = 300.0  # from here on, the host's clock around a run is a fair witness
_RELEVANT = ("synchronizes", "no_gpu_work", "other_stream", "throttled")  # the cautions that can change a ranking
_UNCHECKED = (
    "No result was checked, since the candidate returns no array and changes no argument. "
    "Name its outputs in writes=, or pass check=False."
)


@dataclass(frozen=True)
class Task:
    tunable: Tunable
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def arrays(self) -> list[Any]:
        return list(arrays_by_name(self.tunable.arguments(self.args, self.kwargs)).values())


class Notes(NamedTuple):
    timer: str
    warnings: tuple[str, ...]


class ContextLost(TuneError):
    """A candidate has crashed the GPU context, which nothing in this process can use again."""

    trial: Trial | None = None


def platform_for(arrays: Sequence[Any]) -> Platform:
    """Work on host arrays is timed on the host, even beside a GPU."""
    on_host = arrays and all(view_of(array).device == HOST for array in arrays)
    return platform_on(HOST) if on_host and settings.platform() != "cuda" else default_platform(arrays)


def describe_error(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = " ".join(lines if len(lines) <= 3 else [lines[0], "…", lines[-1]])
    return f"{type(error).__name__}: {text[:400]}".removesuffix(": ")


def _outside_autograd(value: Any) -> Any:
    """Trials that write into a tensor must not add to its history."""
    return value.detach() if getattr(value, "grad_fn", None) is not None else value


class Lab:
    def __init__(self, task: Task) -> None:
        self._tunable, self._options = task.tunable, task.tunable.options
        self._args = tuple(map(_outside_autograd, task.args))
        self._kwargs = {name: _outside_autograd(value) for name, value in task.kwargs.items()}
        self._named = self._tunable.arguments(self._args, self._kwargs)
        arrays = task.arrays
        self._platform = platform_for(arrays)
        self._devices = {self._platform, *(platform_on(view_of(array).device) for array in arrays)}
        self._sampler = Sampler(self._options.sampling, arrays, self._platform)
        self._wait()
        self._workspace = Workspace(self._named, self._options)
        reference = self._options.reference
        if callable(reference):
            keywords = keywords_for(reference, self._tunable.keywords(self._kwargs))
            run = functools.partial(self._run, functools.partial(reference, *self._args, **keywords), None)
            self._judge = Judge(self._workspace, self._options.check, run, None)
        else:
            self._judge = Judge(self._workspace, self._options.check, None, reference)
        self._build_errors: dict[str, str | None] = {}
        self._entries: dict[str, Entry] = {}
        self._last_run_us = 0.0
        self._written: list[Slot] = []
        self._to_reset: list[Slot] = []
        self._scout: Entry | None = None
        self._scouted: tuple[Callable[[], Any], Config] = (lambda: None, {})

    def warm_up(self) -> None:
        """Compile the checks and calibrate the timer now, so that no trial's time-out pays for it."""
        if self._platform.name == "cuda":
            load_kernels(self._platform.device)
            with Sampler(Options(timer=self._options.sampling.timer), (), self._platform) as sampler:
                sampler.warm_up([sampler.add(lambda: None)])

    def build(self, configs: Sequence[Config]) -> None:
        due = [config for config in configs if text_of(config) not in self._build_errors]
        errors = self._tunable.build_all(due, self._args, self._kwargs, self._rehearse) if due else []
        for config, error in zip(due, errors, strict=True):
            if error is not None and not isinstance(error, Exception):
                raise error
            self._build_errors[text_of(config)] = None if error is None else describe_error(error)

    def screen(self, config: Config, baseline: Config | None, lead_us: float = math.inf) -> Trial:
        """Check `config`, and take a first look at its time. `baseline` is the first config that was ok, if any was."""
        self.build([config])
        if message := self._build_errors[text_of(config)]:
            return Trial(config, "failed", message=message)
        self.learn_from(baseline)
        try:
            work = self._work(config)
            run = functools.partial(self._run, work, config)
            if why := self._judge.verdict(run) if self._judge.is_ready else self._judge.learn(run):
                return Trial(config, "wrong", message=why)
            samples = self._first_look(work, config, lead_us)
            return Trial(config, "ok", statistics.median_low(samples), len(samples))
        except _CandidateRaised as raised:
            return self._failure(config, raised.__cause__ or raised)
        except Exception as error:
            if isinstance(error, TuneError) and not self._is_lost():
                raise
            return self._failure(config, error)

    def draw(self, configs: Sequence[Config], count: int, baseline: Config) -> list[Drawn | Trial]:
        """`count` interleaved samples of each config, or the trial of one that fails."""
        self.learn_from(baseline)
        failures = {}
        for config in (config for config in configs if text_of(config) not in self._entries):
            try:
                self.build([config])
                self._add(config)
            except Exception as error:
                failures[text_of(config)] = self._failure(config, error)
        entries = {text: self._entries[text] for config in configs if (text := text_of(config)) not in failures}
        try:
            self._sampler.draw(list(entries.values()), count)
        except DeviceError as error:
            raise ContextLost(f"A candidate crashed during the race: {error}") if self._is_lost() else error from None

        def outcome(config: Config) -> Drawn | Trial:
            if (entry := entries.get(text_of(config))) is None:
                return failures[text_of(config)]
            return (
                self._failure(config, entry.error)
                if entry.error
                else Drawn(entry.samples_us[-count:], entry.resolution_us)
            )

        return list(map(outcome, configs))

    def finish(self, winner: Config) -> Notes:
        cautions = self._sampler.measurement(self._entries[text_of(winner)]).warnings
        warnings = [_UNCHECKED] * self._judge.sees_nothing + [c.message for c in cautions if c.code in _RELEVANT]
        return Notes(self._sampler.timer, tuple(warnings))

    def close(self) -> None:
        """Leave the arguments as they were found."""
        self._sampler.__exit__()
        if self._is_lost():
            return
        unsaved = self._workspace.restore_all()
        self._wait()
        if unsaved:
            names = ", ".join(slot.name for slot in unsaved)
            raise TuneError(f"Tuning has changed {names}, which writes= leaves out, for good. Add it to writes=.")

    def _work(self, config: Config) -> Callable[[], Any]:
        return functools.partial(self._tunable.bind_for_trial(config), *self._args, **self._kwargs)

    def _wait(self) -> None:
        for platform in self._devices:
            platform.synchronize()

    def _is_lost(self) -> bool:
        try:
            self._wait()
        except KgaugeError:
            return True
        return False

    def _run(self, work: Callable[[], Any], config: Config | None) -> Any:
        if config is not None:
            self._hook(config)
        self._wait()  # the candidate may use another stream than the one that its arguments were reset on
        started_ns = time.perf_counter_ns()
        try:
            result = work()
        except TuneError as error:  # that of a tuned function inside it, which fails this candidate alone
            raise _CandidateRaised from error
        settle(result)
        self._wait()
        self._last_run_us = (time.perf_counter_ns() - started_ns) / 1e3
        return result

    def _hook(self, config: Config) -> None:
        if self._options.pre_hook:
            self._options.pre_hook({**self._named, **config})

    def _rehearse(self, config: Config) -> None:
        self._workspace.reset(poison=False)
        try:
            with contextlib.suppress(Exception):  # its trial reports that
                self._run(self._work(config), config)
        finally:
            if self._is_lost():
                self._failure(config, DeviceError("the GPU context is lost"))
            self._workspace.undo_strays()

    def learn_from(self, baseline: Config | None) -> None:
        """Find out what to expect, if this lab has not run the first config that was ok."""
        self._prepare_check()
        if baseline is None or self._judge.is_ready:
            return
        try:
            self.build([baseline])
            why = self._judge.learn(functools.partial(self._run, self._work(baseline), baseline))
        except Exception as error:
            why = describe_error(error)
        if why:
            raise TuneError(f"A config that was right earlier is not any more ({why}). Tune again.")

    def _prepare_check(self) -> None:
        """A set-up may draw new inputs, but every check needs the same ones."""
        if self._options.sampling.setup:
            self._options.sampling.setup()
            self._wait()
            self._workspace.undo_strays()

    def _failure(self, config: Config, error: BaseException) -> Trial:
        if not self._is_lost():
            self._workspace.undo_strays()
            return Trial(config, "failed", message=describe_error(error))
        lost = ContextLost(describe_error(error))
        lost.trial = Trial(config, "crashed", message=describe_error(error))
        raise lost from error

    def _before_sample(self, config: Config) -> None:
        for slot in self._to_reset:
            if slot.zeroed or slot.start is not None:
                fill(slot.array, slot.start or 0)
            else:
                slot.restore()
        self._hook(config)

    def _setup_for(self, config: Callable[[], Config]) -> Callable[[], None] | None:
        if (written := [s for s in self._workspace.slots if s.written]) != self._written:
            self._written, self._to_reset = written, self._workspace.read_and_written()
        return (lambda: self._before_sample(config())) if self._to_reset or self._options.pre_hook else None

    def _add(self, config: Config) -> Entry:
        bound, setup = self._tunable.bind_for_trial(config), self._setup_for(lambda: config)
        entry = self._entries[text_of(config)] = self._sampler.add(bound, self._args, self._kwargs, setup=setup)
        return entry

    def _first_look(self, work: Callable[[], Any], config: Config, lead_us: float) -> list[float]:
        on_gpu, sampling = self._platform.name == "cuda", self._options.sampling
        looks_hopeless = self._last_run_us > _LONG_US and not may_win(self._last_run_us, lead_us)
        if on_gpu and looks_hopeless and sampling.cache != "rotate" and sampling.mode != "graph":
            sample = self._scouting_sample(work, config)
            if not may_win(sample, lead_us):
                return [sample]
        entry = self._add(config)
        self._sampler.draw([entry], 2 if on_gpu else 3)
        if entry.error or not may_win(min(entry.samples_us), lead_us):
            self._sampler.release(self._entries.pop(text_of(config)))
        if entry.error:
            raise _CandidateRaised from entry.error
        return entry.samples_us

    def _scouting_sample(self, work: Callable[[], Any], config: Config) -> float:
        """One sample through an entry that all slow candidates share, which spares each of them three warm-up runs."""
        self._scouted = work, config
        if self._scout is None or self._scout.error:
            setup = self._setup_for(lambda: self._scouted[1])
            self._scout = self._sampler.add(lambda: self._scouted[0](), setup=setup)
        self._sampler.draw([self._scout], 1)
        if self._scout.error:
            raise _CandidateRaised from self._scout.error
        return self._scout.samples_us[-1]


class _CandidateRaised(Exception):
    """Its cause is the candidate's own error."""
