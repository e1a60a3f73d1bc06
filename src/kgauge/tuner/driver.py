"""One tuning run: choose configs, screen them, and race the ones that may win."""

import contextlib
import dataclasses
import itertools
import math
import random
import threading
import time
from collections.abc import Iterator, Sequence

from kgauge.errors import TuneError
from kgauge.measure.sampler.harness import borrow_harness
from kgauge.runtime.platform import Platform
from kgauge.tuner.candidates.dependencies import Dependencies
from kgauge.tuner.executors.local import Executor, LocalExecutor, RaceInterrupted, Standing
from kgauge.tuner.race.evaluator import ContextLost, Notes, Task, platform_for
from kgauge.tuner.race.racing import Race, race
from kgauge.tuner.race.warnings import about_dependencies, about_host_cost, about_wrong_configs
from kgauge.tuner.search.search import Search
from kgauge.tuner.search.spaces import MAX_LISTED, Point, first_allowed
from kgauge.tuner.store.journal import Journal
from kgauge.tuner.trials import Margin, Trial, TuneResult, list_causes
from kgauge.tuner.values import label_of

DEFAULT_MAX_TRIALS = 200
_MAX_TRIALS_BY_TIME = 10_000
_BATCH = 8  # configs that a search proposes at once, so that they compile side by side
_SEARCH_SHARE = 0.8  # of max_time_s; the race has the rest
_MAX_RESTARTS = 3

_tuning = threading.RLock()


@contextlib.contextmanager
def one_at_a_time(platform: Platform) -> Iterator[None]:
    """Two runs in one process would time each other, and might share arguments."""
    with borrow_harness(platform), _tuning:  # in the order of a thread that tunes from inside `bench`
        yield


def open_executor(task: Task, name: str | None) -> Executor:
    if name == "ray":
        from kgauge.tuner.executors.ray import RayExecutor

        return RayExecutor(task)
    if task.tunable.options.isolate:
        from kgauge.tuner.executors.isolation import SpawnedWorkers
        from kgauge.tuner.executors.remote import RemoteExecutor

        return RemoteExecutor(task, SpawnedWorkers)
    return LocalExecutor(task)


class TuningRun:
    """It reads the task's arguments only while it is made, so it can go on after they have changed."""

    def __init__(self, task: Task, identity: str) -> None:
        self._started = time.monotonic()
        self._name, self._options = task.tunable.name, task.tunable.options
        self._platform = platform_for(task.arrays)
        self.space = task.tunable.shortlist(task.args, task.kwargs)
        self._constraint = task.tunable.constraint(task.args, task.kwargs)
        self._default = self._point(first_allowed(self.space, self._constraint))
        self._journal = Journal(identity)
        self._trials: dict[Point, Trial] = {}
        self._standing = Standing()
        self._dependencies = Dependencies(task.tunable.reach)
        self._depends_on: dict[str, str] = {}
        self._resumed: set[Point] = set()

    def carry_out(self, executor: Executor) -> TuneResult:
        with contextlib.closing(executor), contextlib.closing(self._journal):
            try:
                self._resume()
                for points in self._batches():
                    self._screen(executor, points)
                result = self._result(*self._race(executor))
            except ContextLost as lost:
                raise self._explain(lost) from lost.__cause__
        self._journal.discard()
        return result

    def _point(self, config: dict[str, object]) -> Point:
        point = self.space.find(config)
        assert point is not None
        return point

    def _deadline(self, share: float) -> float:
        return self._started + share * (self._options.max_time_s or math.inf)

    def _out_of_time(self) -> bool:
        return self._standing.baseline is not None and time.monotonic() > self._deadline(_SEARCH_SHARE)

    def _allows(self, point: Point) -> bool:
        return self._constraint is None or bool(self._constraint(self.space.config(point)))

    def _note(self, trial: Trial) -> None:
        point = self._point(trial.config)
        self._depends_on |= trial._depends_on or {}
        self._trials[point] = dataclasses.replace(trial, config=self.space.config(point), _depends_on=None)
        if trial.median_us is not None:
            self._standing.lead_us = min(self._standing.lead_us, trial.median_us)
            if self._standing.baseline is None:
                self._standing.baseline = self.space.config(point)
        elif self._standing.baseline is not None and self._point(self._standing.baseline) == point:
            self._standing.baseline = next((t.config for t in self._trials.values() if t.status == "ok"), None)

    def _resume(self) -> None:
        # A config that raised gets another chance, since the cause may have been a passing one, such as a full GPU.
        earlier = {self.space.find(trial.config): trial for trial in self._journal.read()}
        if self._dependencies.changed({k: v for t in earlier.values() for k, v in (t._depends_on or {}).items()}):
            return self._journal.discard()
        others_went_on = any(trial.status == "ok" for trial in earlier.values())
        for point, trial in earlier.items() if self._default in earlier else ():
            settled = trial.status != "failed" or (point == self._default and others_went_on)
            if point is not None and settled and self._allows(point):
                self._note(trial)
                self._resumed |= {point} if trial.samples else set()

    def _batches(self) -> Iterator[list[Point]]:
        options = self._options
        budget = options.max_trials or (_MAX_TRIALS_BY_TIME if options.max_time_s else DEFAULT_MAX_TRIALS)
        whole = min(budget, _BATCH * 2) if options.max_time_s else budget
        if self.space.size <= MAX_LISTED:
            allowed = list(itertools.islice(filter(self._allows, self.space.in_order()), whole + 1))
            if len(allowed) <= whole:
                # In a mixed order a quick config comes early, and the slow ones after it need fewer runs.
                rest = random.Random(options.seed).sample(allowed[1:], len(allowed) - 1)
                yield [point for point in (self._default, *rest) if point not in self._trials]
                return
        search, told = Search(self.space, self._constraint, options.seed), set[Point]()
        if self._default not in self._trials:
            yield [self._default]
        while len(self._trials) < budget and not self._out_of_time():
            for point in sorted(self._trials.keys() - told):
                search.tell(point, self._trials[point].median_us)
                told.add(point)
            if not (points := search.ask(min(_BATCH, budget - len(self._trials)))):
                return
            yield points
            if time.monotonic() > self._deadline(1):
                return

    def _screen(self, executor: Executor, points: Sequence[Point]) -> None:
        for trial in executor.screen([self.space.config(point) for point in points], self._standing):
            self._journal.append(trial)
            self._note(trial)
            if self._out_of_time():
                return

    def _race(self, executor: Executor) -> tuple[Race[Point], Notes]:
        restarts = 0
        while first_looks := {p: t.median_us for p, t in self._trials.items() if t.median_us is not None}:
            try:
                state = race(
                    first_looks,
                    self._default,
                    lambda points, count: executor.draw(list(map(self.space.config, points)), count, self._standing),
                    self._deadline(1),
                    self._resumed,
                )
                notes = executor.finish(list(map(self.space.config, state.ranking[:2])))
                if isinstance(notes, Notes):
                    return state, notes
                raise RaceInterrupted([notes] if notes else [])
            except RaceInterrupted as interrupted:
                for trial in interrupted.failures:
                    self._journal.append(trial)
                    self._note(trial)
                restarts += not interrupted.failures
                if restarts > _MAX_RESTARTS:
                    raise TuneError(
                        f"The race of {self._name} keeps losing its worker. Tune again to resume."
                    ) from None
        self._journal.discard()
        raise TuneError(f"No config of {self._name} is ok:\n{list_causes(self._trials.values())}")

    def _explain(self, lost: ContextLost) -> TuneError:
        if lost.trial is None:
            return TuneError(f"{lost} This process cannot use the GPU any more. Tune with isolate=True.")
        self._journal.append(lost.trial)
        return TuneError(
            f"{self._name} with {label_of(lost.trial.config)} has crashed ({lost}), and this process cannot use the "
            "GPU any more. A new process resumes without that config; with isolate=True a crash costs one trial."
        )

    def _result(self, state: Race[Point], notes: Notes) -> TuneResult:
        for point, look in state.second_looks.items():
            first = self._trials[point]  # it counts only if it was measured in the same way
            alike = first.samples and not look.restarts
            median_us = min(look.median_us, first.median_us or math.inf) if alike else look.median_us
            self._trials[point] = Trial(first.config, "ok", median_us, first.samples + 1)
        for point, drawn in state.drawn.items():
            self._trials[point] = Trial(self.space.config(point), "ok", drawn.median_us, len(drawn.samples_us))

        def margin(rival: Point | None) -> Margin | None:
            if rival is None or rival not in state.ranking[1:]:
                return None
            speedup, low, high, verdict = state.margin_over(rival)
            return Margin(self.space.config(rival), speedup, (low, high), verdict)

        warnings, default = list(notes.warnings), self._trials[self._default]
        if default.status != "ok":
            warnings.append(
                f"The default, {label_of(default.config)}, is not ok ({default.status}: {default.message})."
            )
            if self._options.reference is None and self._options.check is not False:
                warnings[-1] += f" Results were checked against {label_of(self._standing.baseline or {})} instead."
        warnings += about_wrong_configs(self._trials.values())
        warnings += about_dependencies(self._depends_on)
        warnings += about_host_cost(state, lambda point: label_of(self.space.config(point)))
        winner = self._trials[state.ranking[0]]
        return TuneResult(
            best=winner.config,
            median_us=state.leader.median_us,
            trials=tuple(self._trials[p] for p in sorted(self._trials, key=lambda p: (p != self._default, p))),
            over_runner_up=margin(state.ranking[1] if state.ranking[1:] else None),
            over_default=margin(self._default),
            timer=notes.timer,
            platform=self._platform.name,
            device=self._platform.description,
            elapsed_s=time.monotonic() - self._started,
            warnings=tuple(warnings),
            _depends_on=self._depends_on,
        )
