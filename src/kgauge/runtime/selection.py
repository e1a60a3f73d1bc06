"""Which platform to use: arrays choose a kernel's, and the machine chooses a timer's."""

import functools
from collections.abc import Iterable
from typing import Any

from kgauge import settings
from kgauge.runtime.arrays.libraries import view_of
from kgauge.runtime.arrays.view import HOST
from kgauge.runtime.cuda import driver
from kgauge.runtime.platform import Platform


def platform_on(device: int) -> Platform:
    if device != HOST:
        driver.refuse_forked_child()
    return _platform_on(device)


@functools.cache
def _platform_on(device: int) -> Platform:
    if device == HOST:
        from kgauge.runtime.sim.platform import SimPlatform

        return SimPlatform()
    from kgauge.runtime.cuda.platform import CudaPlatform

    return CudaPlatform(device)


def default_platform(arrays: Iterable[Any] = ()) -> Platform:
    """`cuda` where a driver is installed, else `sim`, unless KGAUGE_PLATFORM insists on one.

    The GPU is that of the first GPU array in `arrays`, else the caller's current one.
    """
    if (settings.platform() or ("cuda" if driver.is_installed() else "sim")) == "sim":
        return platform_on(HOST)
    devices = (device for array in arrays if (device := view_of(array).device) != HOST)
    first = next(devices, None)
    return platform_on(driver.current_device() if first is None else first)


def current_platform() -> str:
    """Where timers run now: "cuda" or "sim". A benchmark file can size its arrays by it."""
    return default_platform().name
