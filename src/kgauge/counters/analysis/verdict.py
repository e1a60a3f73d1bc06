"""What bounds a call, in one sentence. docs/counters.md states these rules."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kgauge.counters.analysis.profiles import KernelProfile
from kgauge.counters.analysis.roofs import Roofs
from kgauge.counters.analysis.rules import IDLE, RULE_OF, WORTH_FIXING
from kgauge.counters.launches import Work
from kgauge.counters.metrics.overview import COMPUTE, DRAM, ISSUE, MEMORY, OCCUPANCY
from kgauge.counters.results import CountedKernel
from kgauge.cupti.kernel_names import short_name

TINY_US = 4.0  # about twice what an empty kernel takes, with a cold cache
NEAR_PEAK = 60.0  # percent; below this on both sides, Nsight Compute too points at latency
BUSY_SHARE = 0.5
OUTPUT_IN_L2 = "A cold kernel's output may still be in L2 when the clock stops, so its rate can pass the roof"


class Evidence(NamedTuple):
    work: Sequence[Work]
    time_us: float
    sm_count: int
    host_us: float = 0.0
    counted: Sequence[CountedKernel] = ()
    nbytes: float | None = None
    flops: float | None = None
    roofs: Roofs | None = None
    profiled: Sequence[KernelProfile] = ()


class Verdict(NamedTuple):
    bound: str  # "memory", "compute", "latency", "launches", "wasted work", "idle SMs" or "unknown"
    sentence: str


def judge(evidence: Evidence) -> Verdict:
    """The first rule that applies."""
    if not evidence.work:
        return Verdict("unknown", "No verdict: the call put no work on the GPU.")
    for rule in (_launches, _transfers, _finding, _counters, _roofs, _few_blocks):
        if verdict := rule(evidence):
            return verdict
    return Verdict("unknown", "No verdict: there are no counters per kernel, and no rate is known to be near a roof.")


def _bound_by(bound: str, why: str) -> Verdict:
    return Verdict(bound, f"Bound by {bound}: {why}.")


def _busy_us(work: Sequence[Work]) -> float:
    return sum(item.duration_us for item in work)


def _launches(e: Evidence) -> Verdict | None:
    count, busy_us = len(e.work), _busy_us(e.work)
    if busy_us / count < TINY_US:
        what = "its one launch runs for" if count == 1 else f"its {count:,} launches run for an average of"
        return _bound_by("launches", f"{what} {busy_us / count:.1f} µs, little more than an empty kernel")
    if count > 1 and busy_us < BUSY_SHARE * (call_us := max(e.time_us, e.host_us)):
        why = f"the GPU works for only {busy_us:,.1f} µs of the {call_us:,.1f} µs that its {count:,} launches take"
        return _bound_by("launches", why)
    return None


def _transfers(e: Evidence) -> Verdict | None:
    transfers = [item for item in e.work if item.kind != "kernel"]
    if (share := _busy_us(transfers) / _busy_us(e.work)) <= BUSY_SHARE:
        return None
    # A copy within the card reads and writes each byte.
    moved = sum(item.nbytes * (2 if item.name.endswith("DtoD") else 1) for item in transfers)
    rate = moved / _busy_us(transfers) / 1e3
    return _bound_by("memory", f"copies and memsets take {share:.0%} of its GPU time, at {rate:,.0f} GB/s")


def _finding(e: Evidence) -> Verdict | None:
    """A unit that is busy with wasted work is no bound, so this comes before the counters."""

    def saved_us(kernel: KernelProfile) -> float:
        return (kernel.duration_us or 0) * (1 - 1 / (kernel.findings[0].speedup or 1)) if kernel.findings else 0

    kernel = max(e.profiled, key=saved_us, default=None)
    if kernel is None or saved_us(kernel) < 0.99 * (1 - 1 / WORTH_FIXING) * _busy_us(e.work):
        return None
    first = kernel.findings[0]
    where = f", in {short_name(kernel.name)}" * (len(e.profiled) > 1)
    verdict = _bound_by(RULE_OF[first.code].kind, first._heading + where)
    return verdict._replace(sentence=f"{verdict.sentence} {kernel.summary}".rstrip())


def _counters(e: Evidence) -> Verdict | None:
    # A graph's range includes idle time, which would make anything look like latency.
    if not e.counted or any(kernel.kind != "kernel" for kernel in e.counted):
        return None
    compute, memory, dram, occupancy = (_weighted(e.counted, name) for name in (COMPUTE, MEMORY, DRAM, OCCUPANCY))
    if math.isnan(compute + memory):
        return None
    if max(compute, memory) < NEAR_PEAK:
        if math.isnan(dram):  # the chip has no such counter, and memory may well be at its peak
            return None
        why = f"compute is at {compute:.0f}% of its peak and memory at {memory:.0f}%"
        if (issue := _weighted(e.counted, ISSUE)) >= NEAR_PEAK:  # of the cycles in which an SM has work
            return _bound_by(IDLE, f"{why}, though the SMs that have work issue in {issue:.0f}% of their cycles")
        return _bound_by("latency", f"{why}, and {_idle_sms(e) or f'occupancy is {occupancy:.0f}%'}")
    if memory >= compute:
        where = "" if math.isnan(dram) else f" (DRAM {dram:.0f}%)"
        return _bound_by("memory", f"memory is at {memory:.0f}% of its peak{where} and compute at {compute:.0f}%")
    return _bound_by("compute", f"compute is at {compute:.0f}% of its peak and memory at {memory:.0f}%")


def _weighted(kernels: Sequence[CountedKernel], metric: str) -> float:
    total_us = sum(kernel.duration_us for kernel in kernels)
    return sum(k.values.get(metric, math.nan) * k.duration_us for k in kernels) / total_us if total_us else math.nan


def _roofs(e: Evidence) -> Verdict | None:
    if e.roofs is None:
        return None
    rates = {"memory": ((e.nbytes or 0) / e.time_us * 1e6, e.roofs.bytes_per_s, 1e9, "GB/s")}
    # The kernel may use tensor cores, so only their roof can show that it is at its limit.
    if e.roofs.tensor_flops:
        rates["compute"] = ((e.flops or 0) / e.time_us * 1e6, e.roofs.tensor_flops, 1e12, "TFLOP/s")
    bound = max(rates, key=lambda name: rates[name][0] / rates[name][1])
    rate, roof, scale, unit = rates[bound]
    if 100 * rate / roof < NEAR_PEAK:
        return None
    why = f"it reaches {rate / scale:,.0f} {unit}, {rate / roof:.0%} of this card's measured roof"
    return _bound_by(bound, f"{why}. {OUTPUT_IN_L2}" if bound == "memory" else why)


def _few_blocks(e: Evidence) -> Verdict | None:
    kernels = [item for item in e.work if item.kind == "kernel"]
    if sum(math.prod(kernel.grid) for kernel in kernels) < BUSY_SHARE * e.sm_count and (why := _idle_sms(e)):
        return _bound_by("latency", why)
    return None


def _idle_sms(e: Evidence) -> str | None:
    longest = max((item for item in e.work if item.kind == "kernel"), key=lambda item: item.duration_us, default=None)
    if longest is None or (blocks := math.prod(longest.grid)) >= e.sm_count:
        return None
    return f"its longest kernel has {blocks} block{'s' * (blocks != 1)} for {e.sm_count} SMs"
