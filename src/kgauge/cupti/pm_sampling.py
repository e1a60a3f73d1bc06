"""PM sampling: the GPU writes its counters to a ring buffer at a fixed interval, whatever is running."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kgauge.cupti import holder, library
from kgauge.cupti import profiler_calls as calls
from kgauge.cupti.profiler_host import PassSchedule
from kgauge.cupti.range_profiler import chip_of
from kgauge.errors import CountersError, CuptiError
from kgauge.runtime.cuda.platform import CudaPlatform

RING_BYTES = 512 << 20
BATCH_SAMPLES = 2048  # each takes 25 KB until it is evaluated
_BY_TIME, _KEEP_LATEST = 1, 1


@functools.cache
def _reader() -> ctypes.CDLL:
    return library.load_callbacks(Path(__file__).with_suffix(".c"), "Sampling counters")


@functools.cache
def _schedule(device: int, metrics: tuple[str, ...]) -> PassSchedule:
    chip, query = chip_of(device), calls.PmAvailability(deviceIndex=device).run()
    available = ctypes.create_string_buffer(query.counterAvailabilityImageSize)
    query.pCounterAvailabilityImage = ctypes.addressof(available)
    query.run()
    schedule = PassSchedule(chip, metrics, available)
    if schedule.passes > 1:
        raise CountersError(f'The {chip} cannot sample these counters together. Use metrics="live".')
    return schedule


class PmSampler:
    def __init__(self, handle: int, schedule: PassSchedule, interval_ns: int) -> None:
        own, names = {"pPmSamplingObject": handle}, {"numMetrics": len(schedule.metrics)}
        config = {"configSize": len(schedule.image), "pConfig": ctypes.addressof(schedule.image)}
        ring = {"hardwareBufferSize": RING_BYTES, "hwBufferAppendMode": _KEEP_LATEST}
        calls.PmSetConfig(**own, **config, **ring, samplingInterval=interval_ns, triggerMode=_BY_TIME).run()
        size = calls.PmGetCounterDataSize(**own, **names, pMetricNames=schedule.names, maxSamples=BATCH_SAMPLES).run()
        self._data = ctypes.create_string_buffer(size.counterDataSize)
        address = ctypes.addressof(self._data)
        data = {"pCounterDataImage": address, "counterDataImageSize": len(self._data)}
        self.start, self.stop = calls.PmStart(**own), calls.PmStop(**own)
        self._clear = calls.PmCounterDataImageInitialize(**own, counterDataSize=len(self._data), pCounterData=address)
        self._decode, self._tally = calls.PmDecodeData(**own, **data), calls.PmGetCounterDataInfo(**data)
        self._info = calls.PmGetSampleInfo(**own, **data)
        self._values = calls.EvaluateToGpuValues(
            **data, **names, pHostObject=schedule.host.handle, ppMetricNames=schedule.names
        )
        self._clear.run()

    def read(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The oldest samples in the ring, a batch at most: their starts and ends, and their values."""
        if (status := self._decode.status()) and not self._decode.overflow:  # samples were lost; their times show it
            raise calls.error_for(status, self._decode.doing)
        count = self._tally.run().numCompletedSamples
        times, values = np.empty((count, 2), np.int64), np.empty((count, self._values.numMetrics))
        steps = [part for call in (self._info, self._values) for part in (call.function(), ctypes.byref(call))]
        if status := _reader().kg_read(*steps, ctypes.c_size_t(count), times.ctypes, values.ctypes):
            raise calls.error_for(status, "evaluate the samples")
        self._clear.run()
        return times, values


@contextlib.contextmanager
def enabled(who: str, platform: CudaPlatform, metrics: Sequence[str], interval_ns: int) -> Iterator[PmSampler]:
    """Hold the GPU's counters. Nothing else on the machine can profile until they are released."""
    _reader()
    with contextlib.ExitStack() as undo:
        try:
            undo.enter_context(holder.hold("profiler", who))
        except CuptiError as error:
            raise CountersError(str(error)) from None
        with platform.context.active():
            calls.Initialize().run()
            schedule = _schedule(platform.device, tuple(metrics))
            handle = calls.PmEnable(deviceIndex=platform.device).run().pPmSamplingObject
            undo.callback(calls.PmDisable(pPmSamplingObject=handle).status)
            sampler = PmSampler(handle, schedule, interval_ns)
        yield sampler
