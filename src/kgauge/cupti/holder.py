"""Who holds each of CUPTI's facilities. CUPTI gives each to one client, and a second one silently spoils the first."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Literal

from kgauge.errors import CuptiError

Facility = Literal["activity", "profiler"]
_WHAT = {"activity": "record GPU activity", "profiler": "collect hardware counters"}

_lock = threading.Lock()
_holders: dict[Facility, str] = {}


def torch_profiler_is_running() -> bool:
    return bool(getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False))


def holder_of(facility: Facility) -> str | None:
    """Who holds `facility` now, such as "kg.trace" or "torch.profiler". None if it is free."""
    return _holders.get(facility) or ("torch.profiler" if torch_profiler_is_running() else None)


def acquire(facility: Facility, who: str) -> None:
    with _lock:
        if (other := holder_of(facility)) is not None:
            raise CuptiError(
                f"{who} cannot {_WHAT[facility]} while {other} is running, since CUPTI serves one client at a time. "
                "Run them one after the other."
            )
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
