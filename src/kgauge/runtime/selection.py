"""Which platform to use: arrays choose a kernel's, and the machine chooses a timer's."""

from collections.abc import Iterable, Iterator
from typing import Any

from kgauge import settings
from kgauge.runtime.arrays.libraries import view_of
from kgauge.runtime.cuda import driver
from kgauge.runtime.device import HOST
from kgauge.runtime.platform import Platform
from kgauge.runtime.registry import platform_on


def default_platform(arrays: Iterable[Any] = ()) -> Platform:
    """`cuda` where a driver is installed, else `sim`, unless KGAUGE_PLATFORM insists on one.

    The GPU is that of the first GPU array in `arrays`, else the caller's current one.
    """
    if (settings.platform() or ("cuda" if driver.is_installed() else "sim")) == "sim":
        return platform_on(HOST)
    first = next(gpus_holding(arrays), None)
    return platform_on(driver.current_device() if first is None else first)


def gpus_holding(arrays: Iterable[Any]) -> Iterator[int]:
    return (device for array in arrays if (device := view_of(array).device) != HOST)


def gpu_names(devices: Iterable[int]) -> str:
    return " and ".join(f"cuda:{device}" for device in sorted(devices))


def current_platform() -> str:
    """Where timers run now: "cuda" or "sim". A benchmark file can size its arrays by it."""
    return default_platform().name
