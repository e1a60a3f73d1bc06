"""Who holds each of CUPTI's facilities. CUPTI gives each to one client, and a second one silently spoils the first."""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, Literal

from kgauge.compat import profilers
from kgauge.cupti import library
from kgauge.errors import CuptiError, SetupError
from kgauge.runtime.cuda import driver

Facility = Literal["activity", "profiler"]
_WHAT = {"activity": "record GPU activity", "profiler": "collect hardware counters"}
_SUBSCRIPTION_TAKEN = 39  # CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED

_lock = threading.RLock()
_holders: dict[Facility, str] = {}
_subscribers: list[ctypes.c_void_p] = []  # kgauge's own


def torch_profiler_is_running() -> bool:
    return bool(getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False))


def holder_of(facility: Facility) -> str | None:
    """Who holds `facility` now, such as "kg.trace" or "torch.profiler". None if it is free."""
    if own := _holders.get(facility):
        return own
    if torch_profiler_is_running():
        return "torch.profiler"
    if profilers.jax_is_profiling():
        return "jax.profiler"
    return "Proton" if profilers.proton_has_started() and _another_tool_subscribes() else None


def refuse_beside_unknown_tool(who: str) -> None:
    """For a tool that only its subscription shows. Taking CUPTI's buffers needs none, and would end its profile."""
    # torch.profiler keeps the subscription once it has run. So beside torch, only an injected tool can be told from it.
    ambiguous = "torch.autograd.profiler" in sys.modules and not os.environ.get("CUDA_INJECTION64_PATH")
    if not ambiguous and holder_of("activity") is None and _another_tool_subscribes():
        raise _busy("activity", who, "another profiler")


@contextlib.contextmanager
def subscription(callback: Any) -> Iterator[tuple[int, ctypes.c_void_p]]:
    """Try for CUPTI's one subscription. It gives the status, and the subscriber if that is 0."""
    cupti, subscriber = library.load(), ctypes.c_void_p()
    with _lock:
        if not (status := cupti.cuptiSubscribe(ctypes.byref(subscriber), callback, None)):
            _subscribers.append(subscriber)
    try:
        yield status, subscriber
    finally:
        if not status:
            with _lock:
                # If torch.profiler finds the subscription taken when it first starts, it never records GPU work.
                cupti.cuptiUnsubscribe(subscriber)
                _subscribers.remove(subscriber)


def _another_tool_subscribes() -> bool:
    with _lock, contextlib.suppress(SetupError):
        if driver.is_installed() and not _subscribers:
            with subscription(ctypes.CDLL(None).getpid) as (status, _):  # any C function: no callback is enabled
                return status == _SUBSCRIPTION_TAKEN
    return False


def _busy(facility: Facility, who: str, other: str) -> CuptiError:
    return CuptiError(
        f"{who} cannot {_WHAT[facility]} while {other} is running, since CUPTI serves one client at a time. "
        "Run them one after the other."
    )


def acquire(facility: Facility, who: str) -> None:
    with _lock:
        if (other := holder_of(facility)) is not None:
            raise _busy(facility, who, other)
        _holders[facility] = who


def release(facility: Facility) -> None:
    _holders.pop(facility, None)


@contextlib.contextmanager
def hold(facility: Facility, who: str) -> Iterator[None]:
    acquire(facility, who)
    try:
        yield
    finally:
        release(facility)
