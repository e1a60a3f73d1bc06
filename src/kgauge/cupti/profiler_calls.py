"""The functions of the Range Profiler, PM sampling and their host half. Each takes one struct, and is one row here."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, ClassVar

from kgauge.cupti import activity, library
from kgauge.errors import CountersError

FIRST_VERSION = 24  # CUPTI_API_VERSION of CUDA 12.6
_TOO_OLD = (
    "Hardware counters need CUPTI 12.6 or newer, and the copy in this process is older. "
    "Upgrade the nvidia-cuda-cupti package, or the framework that pins it."
)
_NO_PERMISSION = (
    "this user may not read the GPU's counters (ERR_NVGPUCTRPERM). Run as root; in a container, add "
    '--cap-add=SYS_ADMIN; or have an administrator put "options nvidia NVreg_RestrictProfilingToAdminUsers=0" in a '
    "file under /etc/modprobe.d and reboot. Timing and tracing work without counters."
)
_BUSY = (
    "another profiler holds the GPU's counters. Stop it (Nsight Compute, Nsight Systems with GPU metrics, "
    "another process that counts), or pause DCGM with `dcgmi profile --pause`."
)
_CONFIDENTIAL = (
    "the GPU runs in confidential-compute mode, which switches counters off. "
    "Use a GPU in its ordinary mode, or have an administrator choose the devtools mode."
)
_VIRTUAL = "this virtual GPU does not allow profiling. Have an administrator enable it for the vGPU."
NO_PERMISSION, BUSY, CONFIDENTIAL, VIRTUAL, UNSUPPORTED = 35, 26, 41, 33, 27
_OUT_OF_MEMORY = 8
_CAUSES = {
    NO_PERMISSION: _NO_PERMISSION,
    BUSY: _BUSY,
    36: _BUSY,  # CUPTI_ERROR_OLD_PROFILER_API_INITIALIZED
    39: _BUSY,  # CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED
    CONFIDENTIAL: _CONFIDENTIAL,
    VIRTUAL: _VIRTUAL,
    40: _VIRTUAL,
    UNSUPPORTED: "CUPTI cannot profile this GPU as it is set up. Use a whole Turing or newer card, without SLI.",
    43: "CUPTI cannot profile this MIG instance. Use a whole GPU.",
    45: "this WSL set-up does not allow profiling. Allow access to the counters in the NVIDIA control panel.",
}


class CountersUnavailable(CountersError):
    """The machine is at fault, so every later attempt would fail too."""


def error_for(status: int, doing: str) -> CountersError:
    if status in _CAUSES:
        return CountersUnavailable(f"Cannot {doing}: {_CAUSES[status]}")
    if status == _OUT_OF_MEMORY:
        return CountersError(f"Cannot {doing}: out of memory. Free some, or count fewer metrics or kernels.")
    return CountersError(
        f"Cannot {doing}: CUPTI reports {library.status_name(status)} ({status}). Check that no other "
        "profiler (Nsight, DCGM, another process) uses this GPU, and that the driver is no older than CUPTI."
    )


class Call(ctypes.Structure):
    """The parameters of one function. The caller keeps alive whatever a `c_void_p` field points to."""

    function_name: ClassVar[str]
    doing: ClassVar[str]

    def __init__(self, **fields: Any) -> None:
        last = getattr(type(self), self._fields_[-1][0])
        super().__init__(structSize=last.offset + last.size, **fields)  # CUPTI's sizes leave the tail padding out

    @classmethod
    def function(cls) -> Any:
        if library.lacks_driver():
            raise CountersUnavailable(f"Cannot {cls.doing}. {library.NEEDS_DRIVER}")
        if library.version() < FIRST_VERSION or not hasattr(library.load(), cls.function_name):
            raise CountersUnavailable(_TOO_OLD)
        activity.keep_attached()
        return getattr(library.load(), cls.function_name)

    def status(self) -> int:
        return int(self.function()(ctypes.byref(self)))

    def run(self) -> Any:
        """Call the function, and give the struct with its outputs filled in."""
        if status := self.status():
            raise error_for(status, self.doing)
        return self


CALLS: list[type[Call]] = []


def _call(struct: str, doing: str, **fields: Any) -> type[Call]:
    layout = [("structSize", c_size_t), ("pPriv", c_void_p), *fields.items()]
    members = {"_fields_": layout, "function_name": "cupti" + struct.replace("_", ""), "doing": doing}
    CALLS.append(type(f"CUpti_{struct}_Params", (Call,), members))
    return CALLS[-1]


def c_strings(names: Sequence[str]) -> Any:
    return (c_char_p * len(names))(*(name.encode() for name in names))


_STRINGS = POINTER(c_char_p)
_HOST: dict[str, Any] = {"pHostObject": c_void_p}
_PROFILER: dict[str, Any] = {"pRangeProfilerObject": c_void_p}
_SAMPLER: dict[str, Any] = {"pPmSamplingObject": c_void_p}
_METRICS: dict[str, Any] = {"ppMetricNames": _STRINGS, "numMetrics": c_size_t}
_IMAGE: dict[str, Any] = {"pCounterDataImage": c_void_p, "counterDataImageSize": c_size_t}
_CONFIG: dict[str, Any] = {"configImageSize": c_size_t, "pConfigImage": c_void_p}
_LEVELS = ("isSupported", "architecture", "sli", "vGpu", "confidentialCompute", "cmp", "wsl")

# fmt: off
Initialize = _call("Profiler_Initialize", "start CUPTI's profiler")
DeviceSupported = _call(
    "Profiler_DeviceSupported", "ask about profiling", cuDevice=c_int, **dict.fromkeys(_LEVELS, c_int), api=c_int)
GetChipName = _call("Device_GetChipName", "read the chip's name", deviceIndex=c_size_t, pChipName=c_char_p)

GetSupportedChips = _call("Profiler_Host_GetSupportedChips", "list the chips", numChips=c_size_t, ppChipNames=_STRINGS)
HostInitialize = _call(
    "Profiler_Host_Initialize", "load the chip's metrics",
    profilerType=c_int, pChipName=c_char_p, pCounterAvailabilityImage=c_void_p, **_HOST)
HostDeinitialize = _call("Profiler_Host_Deinitialize", "free the chip's metrics", **_HOST)
GetBaseMetrics = _call("Profiler_Host_GetBaseMetrics", "list the metrics", **_HOST, metricType=c_int, **_METRICS)
GetSubMetrics = _call(
    "Profiler_Host_GetSubMetrics", "list a metric's sub-metrics",
    **_HOST, metricType=c_int, pMetricName=c_char_p, numOfSubmetrics=c_size_t, ppSubMetrics=_STRINGS)
GetMetricProperties = _call(
    "Profiler_Host_GetMetricProperties", "describe a metric",
    **_HOST, pMetricName=c_char_p, pDescription=c_char_p, pHwUnit=c_char_p, pDimUnit=c_char_p, metricType=c_int)
ConfigAddMetrics = _call("Profiler_Host_ConfigAddMetrics", "schedule these metrics", **_HOST, **_METRICS)
GetConfigImageSize = _call(
    "Profiler_Host_GetConfigImageSize", "schedule these metrics", **_HOST, configImageSize=c_size_t)
GetConfigImage = _call("Profiler_Host_GetConfigImage", "schedule these metrics", **_HOST, **_CONFIG)
GetNumOfPasses = _call("Profiler_Host_GetNumOfPasses", "count the passes", **_CONFIG, numOfPasses=c_size_t)
EvaluateToGpuValues = _call(
    "Profiler_Host_EvaluateToGpuValues", "evaluate the metrics",
    **_HOST, **_IMAGE, rangeIndex=c_size_t, **_METRICS, pMetricValues=c_void_p)

Enable = _call("RangeProfiler_Enable", "take the GPU's counters", ctx=c_void_p, **_PROFILER)
Disable = _call("RangeProfiler_Disable", "release the GPU's counters", **_PROFILER)
GetCounterDataSize = _call(
    "RangeProfiler_GetCounterDataSize", "size the counter buffer", **_PROFILER, pMetricNames=_STRINGS,
    numMetrics=c_size_t, maxNumOfRanges=c_size_t, maxNumRangeTreeNodes=c_uint32, counterDataSize=c_size_t)
CounterDataImageInitialize = _call(
    "RangeProfiler_CounterDataImage_Initialize", "clear the counter buffer",
    **_PROFILER, counterDataSize=c_size_t, pCounterData=c_void_p)
SetConfig = _call(
    "RangeProfiler_SetConfig", "configure the GPU's counters", **_PROFILER, configSize=c_size_t, pConfig=c_void_p,
    counterDataImageSize=c_size_t, pCounterDataImage=c_void_p, range=c_int, replayMode=c_int, maxRangesPerPass=c_size_t,
    numNestingLevels=c_uint16, minNestingLevel=c_uint16, passIndex=c_size_t, targetNestingLevel=c_uint16)
Start = _call("RangeProfiler_Start", "start the counters", **_PROFILER)
Stop = _call(
    "RangeProfiler_Stop", "stop the counters",
    **_PROFILER, passIndex=c_size_t, targetNestingLevel=c_size_t, isAllPassSubmitted=c_uint8)
PushRange = _call("RangeProfiler_PushRange", "open a counter range", **_PROFILER, pRangeName=c_char_p)
PopRange = _call("RangeProfiler_PopRange", "close a counter range", **_PROFILER)
DecodeData = _call("RangeProfiler_DecodeData", "decode the counters", **_PROFILER, numOfRangeDropped=c_size_t)
GetCounterDataInfo = _call("RangeProfiler_GetCounterDataInfo", "count the ranges", **_IMAGE, numTotalRanges=c_size_t)

PmAvailability = _call(
    "PmSampling_GetCounterAvailability", "ask which counters can be sampled",
    deviceIndex=c_size_t, counterAvailabilityImageSize=c_size_t, pCounterAvailabilityImage=c_void_p)
PmEnable = _call("PmSampling_Enable", "take the GPU's counters", deviceIndex=c_size_t, **_SAMPLER)
PmDisable = _call("PmSampling_Disable", "release the GPU's counters", **_SAMPLER)
PmSetConfig = _call(
    "PmSampling_SetConfig", "configure sampling", **_SAMPLER, configSize=c_size_t, pConfig=c_void_p,
    hardwareBufferSize=c_size_t, samplingInterval=c_uint64, triggerMode=c_int, hwBufferAppendMode=c_int)
PmGetCounterDataSize = _call(
    "PmSampling_GetCounterDataSize", "size the sample buffer",
    **_SAMPLER, pMetricNames=_STRINGS, numMetrics=c_size_t, maxSamples=c_uint32, counterDataSize=c_size_t)
PmCounterDataImageInitialize = _call(
    "PmSampling_CounterDataImage_Initialize", "clear the sample buffer",
    **_SAMPLER, counterDataSize=c_size_t, pCounterData=c_void_p)
PmStart = _call("PmSampling_Start", "start sampling", **_SAMPLER)
PmStop = _call("PmSampling_Stop", "stop sampling", **_SAMPLER)
PmDecodeData = _call(
    "PmSampling_DecodeData", "decode the samples", **_SAMPLER, **_IMAGE, decodeStopReason=c_int, overflow=c_uint8)
PmGetCounterDataInfo = _call(
    "PmSampling_GetCounterDataInfo", "count the samples",
    **_IMAGE, numTotalSamples=c_size_t, numPopulatedSamples=c_size_t, numCompletedSamples=c_size_t)
PmGetSampleInfo = _call(
    "PmSampling_CounterData_GetSampleInfo", "read a sample's time",
    **_SAMPLER, **_IMAGE, sampleIndex=c_size_t, startTimestamp=c_uint64, endTimestamp=c_uint64)
# fmt: on
