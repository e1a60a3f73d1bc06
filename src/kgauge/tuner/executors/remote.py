"""Trials in other processes, which may die or hang. Isolation and Ray share this."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import os
import pickle
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import cloudpickle

from kgauge.errors import KgaugeError, TuneError, describe_error
from kgauge.runtime.arrays.libraries import gpu_libraries, view_of
from kgauge.tuner.executors.local import RaceInterrupted, Standing, all_drawn
from kgauge.tuner.executors.serialization import pack, unpack
from kgauge.tuner.options import DEFAULT_TIMEOUT_S
from kgauge.tuner.race.evaluator import ContextLost, Evaluator, Notes, Task
from kgauge.tuner.race.racing import Drawn
from kgauge.tuner.trials import Trial
from kgauge.tuner.values import Config

_START_TIMEOUT_S = 300.0


class Service:
    """A worker's side: it holds one task's evaluator, and answers pickled requests."""

    def __init__(self, device: int | None = None) -> None:
        self._device = device
        self._evaluator: Evaluator | None = None

    def answer(self, request: bytes) -> bytes:
        try:
            method, arguments = pickle.loads(request)
            reply = "done", (self._open if method == "open" else getattr(self._evaluator, method))(*arguments)
        except ContextLost as error:
            reply = "lost", str(error)
        except KgaugeError as error:
            reply = "raised", error
        except Exception as error:
            reply = "raised", TuneError(f"A worker failed with {describe_error(error)}")
        return bytes(cloudpickle.dumps(reply))

    def _open(self, packed: bytes) -> None:
        self._evaluator = None  # its arrays go first
        task = unpack(packed, self._device)
        self._scope = contextlib.ExitStack()
        for array in task.arrays[:1]:  # frameworks launch on their current device
            if (device := view_of(array).device) > 0:
                self._scope.enter_context(gpu_libraries([array])[0].use_stream(0, device))
        self._evaluator = Evaluator(task)
        self._evaluator.warm_up()


class WorkerLost(Exception):
    def __init__(self, status: str, message: str) -> None:
        super().__init__(message)
        self.status = status  # "crashed" or "timeout"


class RemoteWorker(Protocol):
    task_id: bytes | None  # the task whose evaluator it holds

    def exchange(self, request: bytes, timeout_s: float) -> bytes:
        """Raises `WorkerLost`."""


class Workers(Protocol):
    width: int
    attempts: int  # more than one where a worker can die through no fault of its job

    def acquire(self, task_id: bytes) -> RemoteWorker: ...

    def release(self, worker: Any, *, lost: bool) -> None:
        """A lost worker is ended, and replaced when one is needed."""

    def close(self) -> None: ...


class _Line:
    """One thread's worker, which is replaced when it is lost."""

    def __init__(self, workers: Workers, task_id: bytes, opening: bytes) -> None:
        self._workers, self._task_id, self._opening = workers, task_id, opening
        self._worker: RemoteWorker | None = None

    def call(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        self._connect()
        return self._exchange(cloudpickle.dumps((method, arguments)), timeout_s)

    def _connect(self) -> None:
        for attempts_left in reversed(range(self._workers.attempts)):
            self._worker = worker = self._worker or self._workers.acquire(self._task_id)
            try:
                if worker.task_id != self._task_id:
                    worker.task_id = None
                    self._exchange(self._opening, _START_TIMEOUT_S)
                    worker.task_id = self._task_id
                return
            except WorkerLost as lost:
                if not attempts_left:
                    raise TuneError(f"A worker did not start: {lost}. Check that it has enough memory.") from None

    def _exchange(self, request: bytes, timeout_s: float) -> Any:
        assert self._worker is not None
        try:
            kind, value = pickle.loads(self._worker.exchange(request, timeout_s))
            if kind == "lost":
                raise WorkerLost("crashed", value)
        except BaseException:  # after Ctrl-C too, the worker is in the middle of something
            self.hang_up(lost=True)
            raise
        if kind == "raised":
            raise value
        return value

    def hang_up(self, *, lost: bool = False) -> None:
        if (worker := self._worker) is not None:
            self._worker = None
            self._workers.release(worker, lost=lost)


class RemoteExecutor:
    def __init__(self, task: Task, make_workers: Callable[[], Workers]) -> None:
        self._opening, self._task_id = pickle.dumps(("open", (pack(task),))), os.urandom(8)
        self._timeout_s = task.tunable.options.timeout_s or DEFAULT_TIMEOUT_S
        self._compiles = task.tunable.compiles
        self._workers = make_workers()
        self._main = self._new_line()

    def _new_line(self) -> _Line:
        return _Line(self._workers, self._task_id, self._opening)

    def screen(self, configs: Sequence[Config], standing: Standing) -> Iterator[Trial]:
        if self._workers.width == 1:
            yield from self._screen_on(self._main, configs, standing)
            return
        pending = collections.deque(configs)
        while pending and standing.baseline is None:  # all others are checked against it
            yield from self._screen_on(self._main, [pending.popleft()], standing)
        self._main.hang_up()
        size = min(8, 1 + len(pending) // (2 * self._workers.width))
        listed = list(pending)
        yield from self._spread([listed[at : at + size] for at in range(0, len(listed), size)], standing)

    def _spread(self, shares: list[list[Config]], standing: Standing) -> Iterator[Trial]:
        arrived: queue.SimpleQueue[Trial | BaseException] = queue.SimpleQueue()
        stopped = threading.Event()

        def work(share: list[Config]) -> None:
            line = self._new_line()
            try:
                for trial in self._screen_on(line, share, standing):
                    arrived.put(trial)
                    if stopped.is_set():
                        return
            except BaseException as error:
                arrived.put(error)
            finally:
                line.hang_up()

        threads = concurrent.futures.ThreadPoolExecutor(self._workers.width)
        try:
            for share in shares:
                threads.submit(work, share)
            for _ in range(sum(map(len, shares))):
                if isinstance(outcome := arrived.get(), BaseException):
                    raise outcome
                yield outcome
        finally:
            stopped.set()
            threads.shutdown(wait=False, cancel_futures=True)

    def _screen_on(self, line: _Line, configs: Sequence[Config], standing: Standing) -> Iterator[Trial]:
        if self._compiles:
            with contextlib.suppress(WorkerLost):  # then each is built in its own trial, which finds the culprit
                line.call("build", list(configs), timeout_s=self._timeout_s * min(len(configs), 10))
        for config in configs:
            yield self._trial(line, config, standing)

    def _trial(self, line: _Line, config: Config, standing: Standing) -> Trial:
        for _ in range(self._workers.attempts):
            try:
                line.call("learn_from", standing.baseline, timeout_s=self._timeout_s)
                trial = line.call("screen", config, standing.baseline, standing.lead_us, timeout_s=self._timeout_s)
                return dataclasses.replace(trial, config=config)  # type: ignore[no-any-return]
            except WorkerLost as lost:
                trial = Trial(config, lost.status, message=str(lost))
        return trial  # type: ignore[no-any-return]

    def draw(self, configs: Sequence[Config], count: int, standing: Standing) -> list[Drawn]:
        try:
            return all_drawn(self._draw(configs, count, standing))
        except WorkerLost:
            failures = []
        for config in configs:  # one at a time, to find out whose fault it was
            try:
                failures += [outcome for outcome in self._draw([config], count, standing) if isinstance(outcome, Trial)]
            except WorkerLost as lost:
                failures.append(Trial(config, lost.status, message=str(lost)))
        raise RaceInterrupted(failures)

    def _draw(self, configs: Sequence[Config], count: int, standing: Standing) -> list[Drawn | Trial]:
        timeout_s = self._timeout_s * (1 + len(configs) * count / 8)  # a trial has about 8 runs
        return self._main.call("draw", list(configs), count, standing.baseline, timeout_s=timeout_s)  # type: ignore[no-any-return]

    def finish(self, leaders: Sequence[Config]) -> Notes | Trial | None:
        try:
            return self._main.call("finish", leaders, timeout_s=self._timeout_s)  # type: ignore[no-any-return]
        except WorkerLost:
            return None

    def close(self) -> None:
        self._main.hang_up()
        self._workers.close()
