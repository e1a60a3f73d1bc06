"""Calls a function again and again from the same state, and says what each call put on the GPU."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

from kgauge.counters.launches import Work, work_in
from kgauge.cupti import activity, holder
from kgauge.errors import CountersError, KgaugeError
from kgauge.measure.sampler.harness import flusher_on
from kgauge.measure.work import finished
from kgauge.runtime.arrays.libraries import current_stream
from kgauge.runtime.arrays.nested import arrays_in
from kgauge.runtime.platform import Platform
from kgauge.runtime.registry import platform_on
from kgauge.runtime.selection import gpu_names
from kgauge.verify.workspace import Roles, Workspace

T = TypeVar("T")


class Replay:
    """After any number of calls, the arrays are as one call leaves them. If its `with` block fails, as before.

    `survey` moves `platform` to the GPU that the calls turn out to work on.
    """

    def __init__(
        self,
        platform: Platform,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        setup: Callable[[], Any] | None = None,
        cache: str = "cold",
        who: str = "kg.count",
    ) -> None:
        self.who, self._cache, self._gpus = who, cache, set[int]()
        self._fn, self._args, self._kwargs, self._setup = fn, args, dict(kwargs or {}), setup
        self._move_to(platform)
        self._arrays = Workspace({"args": args, "kwargs": self._kwargs}, Roles(), on_device=True)

    def _move_to(self, platform: Platform) -> None:
        self.platform, self._stream = platform, current_stream(platform.device, arrays_in((self._args, self._kwargs)))
        if platform.is_capturing(self._stream):
            raise CountersError(f"{self.who} cannot run while a graph is being captured. Give it the graph's replay.")
        platform.synchronize()
        self._flush = flusher_on(platform) if self._cache == "cold" and not platform.simulated else None

    @property
    def notes(self) -> list[str]:
        others = self._gpus - {self.platform.device}
        note = f"The call also works on {gpu_names(others)}, which is left out: this is cuda:{self.platform.device}."
        return [note] * bool(others)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is not None:
            with contextlib.suppress(KgaugeError):
                self.platform.synchronize()
                self._arrays.restore_all()
                self.platform.synchronize()

    def require_cupti_free(self) -> None:
        if other := holder.holder_of("profiler") or holder.holder_of("activity"):
            raise CountersError(
                f"{self.who} cannot run inside {other}, since CUPTI serves one client at a time. Run them in turn."
            )

    def prepare(self) -> None:
        # Only what has changed: rewriting an input would leave it dirty in a warm L2.
        self._arrays.undo_strays()
        if self._setup is not None:
            self._setup()
        self.platform.synchronize()
        if self._flush is not None:
            self._flush(self._stream)
            self.platform.synchronize()

    def call(self) -> None:
        finished(self.platform, lambda: self._fn(*self._args, **self._kwargs))

    def run(self, during: contextlib.AbstractContextManager[T]) -> T:
        """Prepare, then call inside `during`."""
        self.prepare()
        with during as entered:
            self.call()
        return entered

    def observe(self) -> list[Work]:
        """What a call launches. KernelRecording adds instructions to kernels, so it never goes with counting."""
        recorded = self.run(activity.record(self.who, transfers=True)).activity
        if lost := recorded.dropped + recorded.untimed:
            raise CountersError(f"CUPTI lost {lost} of the call's records, so its kernels cannot be named. Try again.")
        self._gpus = set(recorded["device"].tolist())
        return work_in(recorded, self.platform.device)

    def survey(self) -> list[Work]:
        """What a call launches once it has compiled and loaded all that it needs."""
        self.run(contextlib.nullcontext())
        if (work := self.observe()) or not self._gpus:
            return work
        self._move_to(platform_on(min(self._gpus)))
        return self.observe()
