"""SASS metrics: CUPTI patches each kernel, so that it counts what each of its instructions does.

A process gets one session: CUPTI 13.0 refuses a second configuration, even after cuptiFinalize.
"""

import ctypes
from collections import Counter
from collections.abc import Collection
from ctypes import c_char_p, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p

import numpy as np

from kgauge.cupti.profiler_calls import _call
from kgauge.cupti.range_profiler import chip_of

Counts = dict[int, Counter[str]]
"""By the instruction's offset, then by metric."""

# fmt: off
GetNumOfMetrics = _call(
    "SassMetrics_GetNumOfMetrics", "list the instruction metrics", pChipName=c_char_p, numOfMetrics=c_size_t)
GetMetrics = _call(
    "SassMetrics_GetMetrics", "list the instruction metrics",
    pChipName=c_char_p, numOfMetrics=c_size_t, pMetricsList=c_void_p)
SetConfig = _call(
    "SassMetricsSetConfig", "choose the instruction metrics",
    numOfMetricConfig=c_size_t, pConfigs=c_void_p, deviceIndex=c_uint32)
Enable = _call("SassMetricsEnable", "count instructions", ctx=c_void_p, enableLazyPatching=c_uint8)
GetDataProperties = _call(
    "SassMetricsGetDataProperties", "size the instruction counts",
    ctx=c_void_p, numOfPatchedInstructionRecords=c_size_t, numOfInstances=c_size_t)
FlushData = _call(
    "SassMetricsFlushData", "read the instruction counts",
    ctx=c_void_p, numOfPatchedInstructionRecords=c_size_t, numOfInstances=c_size_t, pMetricsData=c_void_p)
# fmt: on
FLUSH_STRUCT_SIZE = 40  # CUPTI's header leaves the last field out, and any other size is refused


class MetricDetails(ctypes.Structure):
    _fields_ = (("metricId", c_uint64), ("pMetricName", c_char_p), ("pMetricDescription", c_char_p))


class SassConfig(ctypes.Structure):
    _fields_ = (("metricId", c_uint64), ("outputGranularity", c_uint8))  # 0 adds all SMs up


class SassData(ctypes.Structure):
    _fields_ = (
        *(("structSize", c_size_t), ("pPriv", c_void_p), ("cubinCrc", c_uint32), ("functionIndex", c_uint32)),
        *(("functionName", c_char_p), ("pcOffset", c_uint32), ("pInstanceValues", c_void_p)),
    )


class SassSession:
    """Counts `metrics`, as far as the chip has them, in the process's next launch."""

    def __init__(self, context: int, device: int, metrics: Collection[str]) -> None:
        self._context, chip = context, chip_of(device).encode()
        known = (MetricDetails * GetNumOfMetrics(pChipName=chip).run().numOfMetrics)()
        GetMetrics(pChipName=chip, numOfMetrics=len(known), pMetricsList=ctypes.addressof(known)).run()
        self._names = {each.metricId: name for each in known if (name := each.pMetricName.decode()) in metrics}
        configs = (SassConfig * len(self._names))(*map(SassConfig, self._names))
        SetConfig(numOfMetricConfig=len(configs), pConfigs=ctypes.addressof(configs), deviceIndex=device).run()
        Enable(ctx=context, enableLazyPatching=1).run()

    def take(self, symbol: str) -> Counts:
        """What that kernel has done. The GPU must be idle."""
        size = GetDataProperties(ctx=self._context).run()
        if not (rows := (SassData * size.numOfPatchedInstructionRecords)()):
            return {}
        values = np.zeros((len(rows), size.numOfInstances, 2), np.uint64)
        for row, own in zip(rows, values, strict=True):
            row.structSize, row.pInstanceValues = ctypes.sizeof(row), own.ctypes.data
        sizes = {"numOfPatchedInstructionRecords": len(rows), "numOfInstances": size.numOfInstances}
        flush = FlushData(ctx=self._context, **sizes, pMetricsData=ctypes.addressof(rows))
        flush.structSize = FLUSH_STRUCT_SIZE
        flush.run()
        counts: Counts = {}
        for row, own in zip(rows, values.tolist(), strict=True):
            for metric, value in own if row.functionName == symbol.encode() else ():
                if value:
                    counts.setdefault(row.pcOffset, Counter())[self._names[metric]] += value
        return counts
