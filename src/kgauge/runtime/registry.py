"""The one `Platform` of each device."""

from kgauge.runtime.bounded import once
from kgauge.runtime.cuda import driver
from kgauge.runtime.device import HOST
from kgauge.runtime.platform import Platform


def platform_on(device: int) -> Platform:
    if device != HOST:
        driver.refuse_forked_child()
    return _platform_on(device)


@once
def _platform_on(device: int) -> Platform:
    if device == HOST:
        from kgauge.runtime.sim.platform import SimPlatform

        return SimPlatform()
    from kgauge.runtime.cuda.platform import CudaPlatform

    return CudaPlatform(device)
