"""How long L2 takes to write back what a call has left in it. Those bytes had not reached memory in the call's time."""

import functools
import statistics

from kgauge.measure.sampler.harness import Harness, Job, flusher_on
from kgauge.measure.work import in_turn, settle

_PAIRS = 5
_NOISE_US = 0.5
_NEGLIGIBLE = 0.005


def write_back_us(harness: Harness, job: Job, stream: int, nbytes: float, call_us: float) -> float | None:
    """What the work adds to a pass that evicts all of L2. None where it could not move the share of peak."""
    platform = harness.platform
    peak_bytes_per_us = platform.info.peak_bytes_per_s / 1e6
    most_us = min(nbytes, platform.info.l2_bytes) / peak_bytes_per_us
    if most_us < max(_NOISE_US, _NEGLIGIBLE * call_us):
        return None
    flusher = flusher_on(platform)
    flush, evict = functools.partial(flusher, stream), functools.partial(flusher.evict, stream)
    work = in_turn(job.setup, flush, lambda: settle(job.work()), platform.synchronize)
    dirty, clean = Job(evict, work, host_ns=20e3), Job(evict, in_turn(flush, platform.synchronize), host_ns=20e3)
    samples = harness.run([clean, *[dirty, clean] * _PAIRS], "globaltimer", stream)[1:]
    job.error = dirty.error
    extra = [a.reading.raw_us - b.reading.raw_us for a, b in zip(samples[::2], samples[1::2], strict=True) if a and b]
    found_us = statistics.median(extra) if extra else 0.0
    return min(found_us, most_us) if found_us > _NOISE_US else 0.0
