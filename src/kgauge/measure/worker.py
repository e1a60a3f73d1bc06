"""`Worker`: runs work to its end, and tells how long that took by the host's clock and by the device's."""

import dataclasses
import numbers
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

from kgauge.errors import InputError
from kgauge.measure.sampler.harness import Job, borrow_harness
from kgauge.measure.sampler.inspection import check_replay, inspect, run_untimed, why_no_graph
from kgauge.measure.timers.kernels import Words, kernels_on, map_words
from kgauge.measure.work import bind, cannot_capture, capture, capturing_libraries, dispatches_later, settle
from kgauge.runtime.arrays.libraries import current_stream
from kgauge.runtime.arrays.nested import arrays_in
from kgauge.runtime.platform import Platform
from kgauge.runtime.registry import platform_on
from kgauge.runtime.selection import default_platform, gpu_names, gpus_holding

_STAMPS = 2


@dataclasses.dataclass(frozen=True, slots=True)
class RunTiming:
    """The host's time for a dispatch and its completion, and the device's own. A device time of 0 is not available."""

    host_ns: int
    device_ns: int = 0

    def __post_init__(self) -> None:
        for value in (self.host_ns, self.device_ns):
            if not (type(value) is int or isinstance(value, numbers.Integral)) or value < 0:
                raise InputError(f"A run's time is a whole number of nanoseconds from 0 up, not {value!r}.")

    @property
    def host_wall_ns(self) -> int:
        return self.host_ns

    @property
    def device_wall_ns(self) -> int:
        return self.device_ns

    @property
    def host_wall_us(self) -> float:
        return self.host_ns / 1e3

    @property
    def device_wall_us(self) -> float:
        return self.device_ns / 1e3


class Moments(NamedTuple):
    """Of one run. The first three are on the host's monotonic clock, and the last two on the device's."""

    began_ns: int
    submitted_ns: int
    completed_ns: int
    device_began_ns: int
    device_ended_ns: int

    def timing(self) -> RunTiming:
        return RunTiming(self.completed_ns - self.began_ns, max(0, self.device_ended_ns - self.device_began_ns))


class Mailbox:
    """Two words that the device stamps, in mapped host memory where there is any."""

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        self._stamp, self._lock = kernels_on(platform).stamp, threading.RLock()
        self._words = map_words(platform, _STAMPS) or Words(platform, _STAMPS)
        self._first, self._last = map(self._words.address, range(_STAMPS))

    def stamped(self, call: Callable[[], Any], stream: int) -> Any:
        self._stamp(stream, self._first)
        result = call()
        settle(result)
        self._stamp(stream, self._last)
        return result

    def time(self, submit: Callable[[int], Any], stream: int) -> Moments:
        """`submit(stream)` must queue the two stamps."""
        with self._lock:
            began_ns = time.monotonic_ns()
            submit(stream)
            submitted_ns = time.monotonic_ns()
            self.platform.synchronize()
            completed_ns = time.monotonic_ns()
            words = self._words
            stamps = words.read(_STAMPS, stream).tolist() if isinstance(words, Words) else words.host
            return Moments(began_ns, submitted_ns, completed_ns, stamps[0], stamps[1])


@dataclasses.dataclass(frozen=True)
class Prepared:
    """What `Worker.prepare` gives. `captured` says whether a graph replays it."""

    captured: bool
    _mailbox: Mailbox = dataclasses.field(repr=False)
    _submit: Callable[[int], Any] = dataclasses.field(repr=False)
    _args: tuple[Any, ...] = dataclasses.field(repr=False)  # a graph holds only their addresses


class Worker:
    """Times every run, with no tracing. `device` is a GPU's ordinal; by default it is the caller's current one."""

    def __init__(self, *, device: int | None = None) -> None:
        if device is not None and not (isinstance(device, int) and device >= 0):
            raise InputError(f"device is a GPU's ordinal, such as 0, not {device!r}.")
        self._platform = default_platform() if device is None else platform_on(device)
        self._mailbox: Mailbox | None = Mailbox(self._platform)
        self.run(lambda: None)  # a kernel's first launch is slow

    @property
    def platform(self) -> str:
        """Either "cuda" or "sim", whose device times are no GPU's."""
        return self._platform.name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the memory that the stamps go to. The end of a `with` block does this."""
        if self._mailbox is not None:
            self._platform.synchronize()  # a run that raised may have left a stamp on its way
        self._mailbox = None

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> RunTiming:
        """Call `fn(*args, **kwargs)` once, and wait for the device."""
        return self._run(fn, args, kwargs).timing()

    def prepare(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Prepared:
        """Bind the call, run it a few times to compile it, and capture it into a graph with its two stamps."""
        mailbox, platform, call = self._open_mailbox(), self._platform, bind(fn, args, kwargs)
        job, stream, held = Job(call), current_stream(platform.device, args), (*args, *kwargs.values(), fn)
        with borrow_harness(platform) as harness:
            result = run_untimed(job, platform)
            self._refuse_other_gpus(gpus_holding(arrays_in((args, kwargs, result))))
            libraries = capturing_libraries(platform, arrays_in((args, kwargs, result)))
            if not libraries or dispatches_later(result):  # sim, or no stream that could be captured
                return Prepared(False, mailbox, lambda on: mailbox.stamped(call, on), held)
            seen = inspect(job, platform, stream)
            self._refuse_other_gpus(seen.gpus)
            if cause := why_no_graph(job, seen, libraries, harness, stream):
                raise cannot_capture(cause)
            launches = seen.launches and seen.launches + _STAMPS
            graph = capture(lambda side: mailbox.stamped(call, side), platform, libraries)
            check_replay(Job(lambda: graph.launch(stream)), launches, platform, stream)
        return Prepared(True, mailbox, graph.launch, held)

    def run_prepared(self, prepared: Prepared) -> RunTiming:
        """Run once what `prepare` gave, and wait for it."""
        return self._run_prepared(prepared).timing()

    def _run(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Moments:
        mailbox, call = self._open_mailbox(), bind(fn, args, kwargs)
        stream, results = current_stream(self._platform.device, args), list[Any]()
        moments = mailbox.time(lambda on: results.append(mailbox.stamped(call, on)), stream)
        if self._platform.other_devices():
            self._refuse_other_gpus(gpus_holding(arrays_in((args, kwargs, results))))
        return moments

    def _refuse_other_gpus(self, used: Iterable[int]) -> None:
        own, gpus = self._platform.device, set(used)
        if gpus and own not in gpus and not self._platform.simulated:
            raise InputError(
                f"The call works on {gpu_names(gpus)}, and this worker times cuda:{own}. "
                f"Use kg.Worker(device={min(gpus)})."
            )

    def _run_prepared(self, prepared: Prepared) -> Moments:
        mailbox = self._open_mailbox()
        if not isinstance(prepared, Prepared) or prepared._mailbox is not mailbox:
            raise InputError("run_prepared takes what this same worker's prepare returned.")
        return mailbox.time(prepared._submit, current_stream(self._platform.device, prepared._args))

    def _open_mailbox(self) -> Mailbox:
        if self._mailbox is None:
            raise InputError("This Worker is closed. Make a new one.")
        return self._mailbox
