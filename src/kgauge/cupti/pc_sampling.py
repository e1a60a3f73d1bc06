"""PC sampling: at a fixed period each SM notes one warp's instruction, and why that warp is waiting."""

import contextlib
import ctypes
import re
from collections.abc import Iterator
from ctypes import c_char_p, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

import numpy as np

from kgauge.cupti.profiler_calls import _call, error_for

_REASON, _NAME_BYTES = re.compile(r"smsp__pcsamp_warps_issue_stalled_(\w+)(?<!_not_issued)"), 128
_PERIOD, _REASONS, _HARDWARE_BUFFER, _MODE, _START_AND_STOP, _BUFFER, _SLEEP_MS = 1, 2, 4, 5, 6, 8, 9
_KERNEL_BY_KERNEL = 2  # the one mode in which a sample names its launch
_HARDWARE_BUFFER_BYTES, _BATCH = 32 << 20, 4096


class Sampled(NamedTuple):
    """One instruction of one launch."""

    correlation: int
    checksum: int  # of the cubin
    symbol: str
    offset: int
    stalls: dict[str, int]  # samples, by CUPTI's name for the reason, such as "long_scoreboard"


# fmt: off
Enable = _call("PCSampling_Enable", "start sampling", ctx=c_void_p)
Disable = _call("PCSampling_Disable", "end sampling", ctx=c_void_p)
Start = _call("PCSampling_Start", "start sampling", ctx=c_void_p)
Stop = _call("PCSampling_Stop", "stop sampling", ctx=c_void_p)
GetData = _call("PCSampling_GetData", "read the samples", ctx=c_void_p, pcSamplingData=c_void_p)
GetNumStallReasons = _call(
    "PCSampling_GetNumStallReasons", "list the stall reasons", ctx=c_void_p, numStallReasons=c_void_p)
GetStallReasons = _call(
    "PCSampling_GetStallReasons", "list the stall reasons",
    ctx=c_void_p, numStallReasons=c_size_t, stallReasonIndex=c_void_p, stallReasons=c_void_p)
Configure = _call(
    "PCSampling_SetConfigurationAttribute", "configure sampling",
    ctx=c_void_p, numAttributes=c_size_t, pPCSamplingConfigurationInfo=c_void_p)
# fmt: on


class PCData(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("size", "cubinCrc", "pcOffset")),
        *(("functionIndex", c_uint32), ("pad", c_uint32), ("functionName", c_char_p)),
        *(("stallReasonCount", c_size_t), ("stallReason", c_void_p), ("correlationId", c_uint32)),
    )


class SamplingData(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("size", "collectNumPcs", "totalSamples", "droppedSamples", "totalNumPcs")),
        *(("remainingNumPcs", c_size_t), ("rangeId", c_uint64), ("pPcData", c_void_p)),
        *(("nonUsrKernelsTotalSamples", c_uint64), ("hardwareBufferFull", c_uint8)),
    )


class ConfigurationInfo(ctypes.Structure):
    _fields_ = (("attributeType", c_uint32), ("attributeStatus", c_uint32), ("attributeData", c_uint64 * 3))


class PcSampler:
    def __init__(self, context: int, period: int) -> None:
        self._context, self._reasons = context, _stall_reasons(context)
        self._stalls = np.zeros((_BATCH, len(self._reasons), 2), np.uint32)
        self._rows = (PCData * _BATCH)()
        for row, stalls in zip(self._rows, self._stalls, strict=True):
            row.size, row.stallReason = ctypes.sizeof(row), stalls.ctypes.data
        self._data = SamplingData(ctypes.sizeof(SamplingData), _BATCH, pPcData=ctypes.addressof(self._rows))
        self._wanted = np.array(list(self._reasons), np.uint32)
        settings = {
            _PERIOD: (period,),
            _REASONS: (len(self._wanted), self._wanted.ctypes.data),
            _HARDWARE_BUFFER: (_HARDWARE_BUFFER_BYTES,),
            _MODE: (_KERNEL_BY_KERNEL,),
            _START_AND_STOP: (1,),
            _BUFFER: (ctypes.addressof(self._data),),
            _SLEEP_MS: (2,),  # stopping waits for CUPTI's threads, which otherwise sleep for 100 ms
        }
        info = (ConfigurationInfo * len(settings))(
            *(ConfigurationInfo(kind, 0, value) for kind, value in settings.items())
        )
        Configure(ctx=context, numAttributes=len(info), pPCSamplingConfigurationInfo=ctypes.addressof(info)).run()

    @contextlib.contextmanager
    def running(self) -> Iterator[list[Sampled]]:
        """Sample the block, which must wait for its kernels. Afterwards the list holds what was found."""
        found: list[Sampled] = []
        Start(ctx=self._context).run()
        try:
            yield found
        finally:
            status = Stop(ctx=self._context).status()
        if status:
            raise error_for(status, "read the samples")
        found += self._batch()  # stopping has put the first one into the buffer
        while GetData(ctx=self._context, pcSamplingData=ctypes.addressof(self._data)).run() and self._data.totalNumPcs:
            found += self._batch()

    def _batch(self) -> Iterator[Sampled]:
        for row, stalls in zip(self._rows[: self._data.totalNumPcs], self._stalls, strict=False):
            pairs = stalls[: row.stallReasonCount].tolist()
            reasons = {self._reasons[reason]: count for reason, count in pairs if count and self._reasons[reason]}
            yield Sampled(row.correlationId, row.cubinCrc, row.functionName.decode(), row.pcOffset, reasons)
        self._data.totalNumPcs = 0


def _stall_reasons(context: int) -> dict[int, str]:
    """By index. Those that are no reason of their own have an empty name."""
    count = c_size_t()
    GetNumStallReasons(ctx=context, numStallReasons=ctypes.addressof(count)).run()
    indices, texts = np.zeros(count.value, np.uint32), np.zeros(count.value, f"S{_NAME_BYTES}")
    addresses = texts.ctypes.data + _NAME_BYTES * np.arange(count.value, dtype=np.uint64)
    places = {"stallReasonIndex": indices.ctypes.data, "stallReasons": addresses.ctypes.data}
    GetStallReasons(ctx=context, numStallReasons=count.value, **places).run()
    # A reason that ends in "_not_issued" counts a part of another's samples again.
    found = ((index, _REASON.fullmatch(text.decode())) for index, text in zip(indices.tolist(), texts, strict=True))
    return {index: match[1] if match else "" for index, match in found}


@contextlib.contextmanager
def enabled(context: int, period: int) -> Iterator[PcSampler]:
    """Each SM takes a sample every 2 ** `period` cycles. Kernels run one at a time."""
    Enable(ctx=context).run()
    try:
        sampler = PcSampler(context, period)  # kept, since disabling writes to its buffer
        yield sampler
    finally:
        Disable(ctx=context).status()
