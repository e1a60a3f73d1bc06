"""The half of CUPTI's profiler that knows each chip's metrics. It needs no GPU and no privilege."""

import ctypes
import functools
import weakref
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from kgauge.cupti import profiler_calls as calls
from kgauge.errors import InputError

KINDS = ("counter", "ratio", "throughput")  # in the order of CUpti_MetricType
_PM_SAMPLING = 1  # CUpti_ProfilerType
# CUPTI 12.6 answers only to a full name. These sub-metrics leave a metric's unit as it is.
_PLAIN = {"counter": ".sum", "ratio": ".ratio", "throughput": ".avg.pct_of_peak_sustained_elapsed"}
# Counters that mean the same, and go by another name on some chips.
_RENAMED = {"dram__bytes_read": "dram__bytes_op_read", "dram__bytes_write": "dram__bytes_op_write"}

Sampled: TypeAlias = "bool | ctypes.Array[ctypes.c_char]"


class Properties(NamedTuple):
    description: str
    hardware: str
    unit: str


@functools.cache
def supported_chips() -> tuple[str, ...]:
    found = calls.GetSupportedChips().run()
    return tuple(name.decode() for name in found.ppChipNames[: found.numChips])


class Host:
    """One chip's metrics: those of the Range Profiler, or those that PM sampling can read.

    `sampled` is True for all of the latter, or an image of those that one device offers.
    """

    def __init__(self, chip: str, sampled: Sampled = False) -> None:
        if chip not in supported_chips():
            raise InputError(
                f"This copy of CUPTI does not know the chip {chip!r}. It knows: {', '.join(supported_chips())}."
            )
        self._sampled = sampled
        kind = {"profilerType": _PM_SAMPLING} if sampled else {}
        if not isinstance(sampled, bool):
            kind["pCounterAvailabilityImage"] = ctypes.addressof(sampled)
        self.handle = calls.HostInitialize(pChipName=chip.encode(), **kind).run().pHostObject
        weakref.finalize(self, calls.HostDeinitialize(pHostObject=self.handle).status).atexit = False

    def base_metrics(self, kind: str) -> list[str]:
        found = calls.GetBaseMetrics(pHostObject=self.handle, metricType=KINDS.index(kind)).run()
        return list(dict.fromkeys(name.decode() for name in found.ppMetricNames[: found.numMetrics]))

    def sub_metrics(self, base: str, kind: str) -> list[str]:
        name = (base + _PLAIN[kind]).encode()
        query = calls.GetSubMetrics(pHostObject=self.handle, metricType=KINDS.index(kind), pMetricName=name)
        return [sub.decode() for sub in query.run().ppSubMetrics[: query.numOfSubmetrics]]

    def properties(self, base: str, kind: str) -> Properties:
        name = (base + _PLAIN[kind]).encode()
        found = calls.GetMetricProperties(pHostObject=self.handle, pMetricName=name).run()
        return Properties(*((text or b"").decode() for text in (found.pDescription, found.pHwUnit, found.pDimUnit)))


def name_on(chip: str, metric: str) -> str:
    """What `chip` calls a metric."""
    base, dot, sub_metric = metric.partition(".")
    return _renamed_on(chip).get(base, base) + dot + sub_metric if base in _RENAMED else metric


@functools.cache
def _renamed_on(chip: str) -> dict[str, str]:
    counters = set(Host(chip).base_metrics("counter"))
    return {usual: own for usual, own in _RENAMED.items() if usual not in counters and own in counters}


class PassSchedule:
    """Which counters to read in which pass, for a list of metrics. `names` are the chip's own for them."""

    def __init__(self, chip: str, metrics: Sequence[str], sampled: Sampled = False) -> None:
        self.metrics = tuple(metrics)
        self.names = calls.c_strings([name_on(chip, metric) for metric in metrics])
        self.host = Host(chip, sampled)  # its own, since a host object never forgets a metric
        handle = self.host.handle
        calls.ConfigAddMetrics(pHostObject=handle, ppMetricNames=self.names, numMetrics=len(metrics)).run()
        self.image = ctypes.create_string_buffer(calls.GetConfigImageSize(pHostObject=handle).run().configImageSize)
        image = {"configImageSize": len(self.image), "pConfigImage": ctypes.addressof(self.image)}
        calls.GetConfigImage(pHostObject=handle, **image).run()
        self.passes: int = calls.GetNumOfPasses(**image).run().numOfPasses
