"""The half of CUPTI's profiler that reads counters on a GPU."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

from kgauge.cupti import capture, holder
from kgauge.cupti import profiler_calls as calls
from kgauge.cupti.profiler_host import PassSchedule
from kgauge.errors import CountersError, CuptiError
from kgauge.runtime.cuda.platform import CudaPlatform

_AUTO_RANGE, _USER_RANGE, _USER_REPLAY = 1, 2, 3
_NOT_INITIALIZED = 15
_REFUSED = (1, 2)  # CUpti_Profiler_Support_Level: unsupported, disabled


def initialize() -> None:
    """After cuptiFinalize the profiler cannot start CUPTI by itself, as a subscription can."""
    if (status := calls.Initialize().status()) == _NOT_INITIALIZED:
        with capture.subscription():
            status = calls.Initialize().status()
    if status:
        raise calls.error_for(status, calls.Initialize.doing)


@functools.cache
def chip_of(device: int) -> str:
    """The chip's name, such as "GH100"."""
    initialize()
    return str(calls.GetChipName(deviceIndex=device).run().pChipName.decode())


def _refuse_unsupported(device: int) -> None:
    support = calls.DeviceSupported(cuDevice=device)
    if support.status() == 0 and support.isSupported in _REFUSED:
        causes = {calls.CONFIDENTIAL: support.confidentialCompute, calls.VIRTUAL: support.vGpu}
        status = next((status for status, level in causes.items() if level in _REFUSED), calls.UNSUPPORTED)
        raise calls.error_for(status, "read hardware counters")


class RangeProfiler:
    """An enabled profiler with room for `capacity` ranges, and each of its calls filled in and ready to `run`.

    An automatic range is one kernel and nothing else. A user range is whatever lies between `push` and `pop`.
    """

    def __init__(self, context: int, handle: int, schedule: PassSchedule, capacity: int, automatic: bool) -> None:
        self.context = context
        self.schedule, self.automatic = schedule, automatic
        own, count = {"pRangeProfilerObject": handle}, len(schedule.metrics)
        size = calls.GetCounterDataSize(
            **own, pMetricNames=schedule.names, numMetrics=count, maxNumOfRanges=capacity, maxNumRangeTreeNodes=capacity
        )
        self._data = ctypes.create_string_buffer(size.run().counterDataSize)
        data = {"pCounterDataImage": ctypes.addressof(self._data), "counterDataImageSize": len(self._data)}
        self.values = (ctypes.c_double * count)()
        self.clear = calls.CounterDataImageInitialize(
            **own, counterDataSize=len(self._data), pCounterData=ctypes.addressof(self._data)
        )
        self.configure = calls.SetConfig(
            **own,
            **data,
            configSize=len(schedule.image),
            pConfig=ctypes.addressof(schedule.image),
            range=_AUTO_RANGE if automatic else _USER_RANGE,
            replayMode=_USER_REPLAY,
            maxRangesPerPass=capacity,
            numNestingLevels=1,
            minNestingLevel=1,
            targetNestingLevel=1,
        )
        self.start, self.stop = calls.Start(**own), calls.Stop(**own)
        self.push, self.pop = calls.PushRange(**own, pRangeName=b"range"), calls.PopRange(**own)
        self.decode, self.tally = calls.DecodeData(**own), calls.GetCounterDataInfo(**data)
        self.evaluate = calls.EvaluateToGpuValues(
            **data,
            pHostObject=schedule.host.handle,
            ppMetricNames=schedule.names,
            numMetrics=count,
            pMetricValues=ctypes.addressof(self.values),
        )
        self.clear.run()
        self.configure.run()

    @contextlib.contextmanager
    def one_pass(self) -> Iterator[None]:
        """Count the whole block: kernel by kernel, or as one user range."""
        closing = [self.stop] if self.automatic else [self.pop, self.stop]
        self.start.run()
        try:
            if not self.automatic:
                self.push.run()
            yield
        finally:
            statuses = [call.status() for call in closing]
        if status := next(filter(None, statuses), 0):
            raise calls.error_for(status, "read the counters")

    def read(self) -> tuple[list[list[float]], int]:
        """After the last pass: each range's values, and how many ranges had no room."""
        dropped = self.decode.run().numOfRangeDropped
        rows = []
        for index in range(self.tally.run().numTotalRanges):
            self.evaluate.rangeIndex = index
            self.evaluate.run()
            rows.append(list(self.values))
        return rows, dropped


@contextlib.contextmanager
def enabled(
    who: str, platform: CudaPlatform, schedule: PassSchedule, *, capacity: int, automatic: bool
) -> Iterator[RangeProfiler]:
    """Hold the GPU's counters. Nothing else on the machine can profile until they are released."""
    try:
        holder.acquire("profiler", who)
    except CuptiError as error:
        raise CountersError(str(error)) from None
    with contextlib.ExitStack() as undo:
        undo.callback(holder.release, "profiler")
        with platform.context.active():
            initialize()
            _refuse_unsupported(platform.device)
            context = int(platform.context.handle)
            handle = calls.Enable(ctx=context).run().pRangeProfilerObject
            undo.callback(_disable, platform, handle)
            profiler = RangeProfiler(context, handle, schedule, capacity, automatic)
        yield profiler


def _disable(platform: CudaPlatform, handle: int) -> None:
    with platform.context.active():
        calls.Disable(pRangeProfilerObject=handle).status()
