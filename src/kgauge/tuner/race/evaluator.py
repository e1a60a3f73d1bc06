"""Builds, checks and times candidates in this process. Every executor runs one of these somewhere."""

import contextlib
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kgauge import settings
from kgauge.errors import DeviceError, KgaugeError, TuneError, describe_error
from kgauge.measure.options import Options
from kgauge.measure.sampler.sampler import Sampler
from kgauge.measure.sampler.series import Series
from kgauge.measure.work import in_turn, settle
from kgauge.runtime.arrays.libraries import view_of
from kgauge.runtime.arrays.nested import arrays_by_name
from kgauge.runtime.device import HOST
from kgauge.runtime.platform import Platform
from kgauge.runtime.registry import platform_on
from kgauge.runtime.selection import default_platform
from kgauge.tuner.candidates.arguments import keywords_for
from kgauge.tuner.candidates.dependencies import Dependencies
from kgauge.tuner.candidates.tunables import Builder, Tunable
from kgauge.tuner.race.racing import Drawn
from kgauge.tuner.race.timing import CandidateTimer, Contender, Witness
from kgauge.tuner.trials import Trial
from kgauge.tuner.values import Config, text_of
from kgauge.verify.checker import Checker
from kgauge.verify.elements import load_kernels
from kgauge.verify.snapshots import fill
from kgauge.verify.workspace import Roles, Workspace

# The warnings that can change a ranking.
_RELEVANT = (
    "synchronizes",
    "samples_dropped",
    "uneven",
    "no_gpu_work",
    "other_stream",
    "other_thread",
    "other_gpu",
    "throttled",
)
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


def _outside_autograd(value: Any) -> Any:
    """Trials that write into a tensor must not add to its history."""
    return value.detach() if getattr(value, "grad_fn", None) is not None else value


class Evaluator:
    def __init__(self, task: Task) -> None:
        self._tunable, self._options = task.tunable, task.tunable.options
        self._args = tuple(map(_outside_autograd, task.args))
        self._kwargs = {name: _outside_autograd(value) for name, value in task.kwargs.items()}
        self._named = self._tunable.arguments(self._args, self._kwargs)
        arrays = task.arrays
        self._platform = platform_for(arrays)
        self._devices = {self._platform, *(platform_on(view_of(array).device) for array in arrays)}
        self._timer = CandidateTimer(self._options.sampling, self._args, self._kwargs, arrays, self._platform)
        self._wait()
        if not self._platform.simulated:
            load_kernels(self._platform.device)
        roles, setup = Roles(*(getattr(self._options, name) for name in Roles._fields)), self._options.sampling.setup
        self._workspace = Workspace(self._named, roles, setup and in_turn(setup, self._wait))
        reference, run = self._options.reference, None
        if callable(reference):
            keywords = keywords_for(reference, self._tunable.keywords(self._kwargs))
            run = functools.partial(self._run, functools.partial(reference, *self._args, **keywords), None)
        self._checker = Checker(self._workspace, self._options.check, run, None if run else reference)
        self._build_errors: dict[str, str | None] = {}
        self._witness = Witness(0.0, 0.0)
        self._dependencies, self._recorded = Dependencies(self._tunable.reach), set[str]()
        self._timer.sampler.__enter__()

    def warm_up(self) -> None:
        """Calibrate the timer now, so that no trial's time-out pays for it."""
        if not self._platform.simulated:
            with Sampler(Options(timer=self._options.sampling.timer), (), self._platform) as sampler:
                sampler.warm_up([sampler.add(lambda: None)])

    def build(self, configs: Sequence[Config]) -> None:
        due = [config for config in configs if text_of(config) not in self._build_errors]
        builder = Builder(self._build, self._rehearse)
        errors = self._tunable.build_all(due, self._args, self._kwargs, builder) if due else []
        if due and self._tunable.compiles:
            self._workspace.undo_strays()  # a config's hook may have written
        for config, error in zip(due, errors, strict=True):
            if error is not None and not isinstance(error, Exception):
                raise error
            self._build_errors[text_of(config)] = None if error is None else describe_error(error)

    def screen(self, config: Config, baseline: Config | None, lead_us: float = math.inf) -> Trial:
        """Check `config`, and take a first look at its time. `baseline` is the first config that was ok, if any was."""
        return dataclasses.replace(self._screen(config, baseline, lead_us), _depends_on=self._dependencies.found())

    def _screen(self, config: Config, baseline: Config | None, lead_us: float) -> Trial:
        self.build([config])
        if message := self._build_errors[text_of(config)]:
            return Trial(config, "failed", message=message)
        self.learn_from(baseline)
        try:
            work = self._work(config)
            run = functools.partial(self._run, work, config)
            why, arrays = self._checker.examine(run) if self._checker.is_ready else (self._checker.learn(run), ())
            if why:
                return Trial(config, "wrong", message=why, _differs_in=arrays)
            contender, witness = self._contender(config), self._witness
            if self._options.max_time_s is None and self._timer.can_put_off(contender, witness, lead_us):
                return Trial(config, "ok", witness.waited_us)
            entry = self._timer.first_look(contender, witness, lead_us)
            if entry.error:
                return self._failure(config, entry.error)
            return Trial(config, "ok", statistics.median_low(entry.samples_us), len(entry.samples_us))
        except _CandidateRaised as raised:
            return self._failure(config, raised.__cause__ or raised)
        except Exception as error:
            if isinstance(error, ContextLost) or (isinstance(error, TuneError) and not self._is_lost()):
                raise
            return self._failure(config, error)

    def draw(self, configs: Sequence[Config], count: int, baseline: Config) -> list[Drawn | Trial]:
        """`count` interleaved samples of each config, or the trial of one that fails."""
        self.learn_from(baseline)
        outcomes: list[Series | Trial] = []
        self.build(configs)
        for config in configs:
            try:
                outcomes.append(self._timer.entry(self._contender(config)))
            except Exception as error:
                outcomes.append(self._failure(config, error))
        try:
            self._timer.sampler.draw([entry for entry in outcomes if isinstance(entry, Series)], count)
        except DeviceError as error:
            raise ContextLost(f"A candidate crashed during the race: {error}") if self._is_lost() else error from None

        def drawn(config: Config, entry: Series | Trial) -> Drawn | Trial:
            if isinstance(entry, Trial):
                return entry
            if entry.error:
                return self._failure(config, entry.error)
            host_us = min(sample.host_us for sample in entry.taken) / entry.calls_per_sample
            idle, restarts = entry.is_idle and not self._platform.simulated, self._timer.sampler.restarts
            return Drawn(entry.samples_us[-count:], entry.resolution_us, host_us, idle, restarts)

        return list(map(drawn, configs, outcomes))

    def finish(self, leaders: Sequence[Config]) -> Notes | Trial | None:
        """A trial if the winner is not right any more; None if a leader needs another timer than it had."""
        watch, contenders = self._timer, list(map(self._contender, leaders))
        try:
            if any(contender.name not in watch.entries for contender in contenders) or not watch.confirm(contenders):
                return None
        except Exception as error:  # the next race finds out which of them fails
            self._failure(leaders[0], error)
            watch.entries.clear()
            return None
        measured = watch.sampler.measurement(watch.entries[contenders[0].name]).warnings
        if failure := self._check_again(leaders[0]):
            return failure
        relevant = set(_RELEVANT) - ({"uneven"} if watch.sampler.timer == "host" else set())  # a busy host is
        warnings = [_UNCHECKED] * self._checker.sees_nothing + [c.message for c in measured if c.code in relevant]
        return Notes(watch.sampler.timer, tuple(warnings))

    def close(self) -> None:
        """Leave the arguments as they were found."""
        self._timer.sampler.__exit__()
        del self._timer, self._checker  # they refer back to this, and would keep arrays until a garbage collection
        if self._is_lost():
            return
        unsaved = self._workspace.restore_all()
        self._wait()
        if unsaved:
            names = ", ".join(slot.name for slot in unsaved)
            raise TuneError(f"Tuning has changed {names}, which writes= leaves out, for good. Add it to writes=.")

    def _check_again(self, config: Config) -> Trial | None:
        if not self._checker.enabled:
            return None
        try:
            why, _ = self._checker.examine(functools.partial(self._run, self._work(config), config))
        except Exception as error:
            return self._failure(config, error.__cause__ or error if isinstance(error, _CandidateRaised) else error)
        return Trial(config, "wrong", message=f"it was right at first, but after the race {why}") if why else None

    def _build(self, config: Config) -> None:
        with self._dependencies.recording.running():
            self._tunable.build(config, self._args, self._kwargs)

    @contextlib.contextmanager
    def _recording(self, config: Config | None) -> Iterator[None]:
        """Until the config, or with None the reference, has run to its end once. Recording slows Python down."""
        name = text_of(config)
        due = name not in self._recorded and (config is None or self._tunable.runs_python)
        with self._dependencies.recording.running() if due else contextlib.nullcontext():
            yield
        self._recorded.add(name)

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
            with self._recording(config):
                result = work()
        except TuneError as error:  # that of a tuned function inside it, which fails this candidate alone
            raise _CandidateRaised from error
        returned_ns = time.perf_counter_ns()
        settle(result)
        self._wait()
        self._witness = Witness((returned_ns - started_ns) / 1e3, (time.perf_counter_ns() - started_ns) / 1e3)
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
        """Find out what to expect, if this evaluator has not run the first config that was ok."""
        if baseline is None or self._checker.is_ready:
            return
        try:
            self.build([baseline])
            why = self._checker.learn(functools.partial(self._run, self._work(baseline), baseline))
        except Exception as error:
            why = describe_error(error)
        if why:
            raise TuneError(f"A config that was right earlier is not any more ({why}). Tune again.")

    def _failure(self, config: Config, error: BaseException) -> Trial:
        if not self._is_lost():
            self._workspace.undo_strays()
            return Trial(config, "failed", message=describe_error(error))
        lost = ContextLost(describe_error(error))
        lost.trial = Trial(config, "crashed", message=describe_error(error))
        raise lost from error

    def _before_sample(self, config: Config) -> None:
        for slot in self._workspace.read_and_written():
            if slot.zeroed or slot.start is not None:
                fill(slot.array, slot.start or 0)
            else:
                slot.restore()
        self._hook(config)

    def _contender(self, config: Config) -> Contender:
        setup = functools.partial(self._before_sample, config)
        needed = self._workspace.read_and_written() or self._options.pre_hook
        return Contender(text_of(config), self._tunable.bind_for_trial(config), setup if needed else None)


class _CandidateRaised(Exception):
    """Its cause is the candidate's own error."""
