"""The step from a platform to its chip's counters."""

from kgauge.counters.metrics.catalog import Catalog, catalog_of
from kgauge.cupti import range_profiler
from kgauge.errors import CountersError
from kgauge.runtime.cuda.platform import CudaPlatform
from kgauge.runtime.platform import Platform


def gpu_with_counters(platform: Platform) -> tuple[CudaPlatform, Catalog]:
    if not isinstance(platform, CudaPlatform):
        raise CountersError(
            "Hardware counters need an NVIDIA GPU, and the sim platform has none. "
            "Run this on a GPU. Without one, `kgauge metrics --chip GH100` still lists metrics and counts passes."
        )
    return platform, catalog_of(range_profiler.chip_of(platform.device))
