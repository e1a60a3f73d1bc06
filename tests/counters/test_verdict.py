import pytest

from kgauge.counters.analysis.occupancy import HOPPER, theoretical_occupancy
from kgauge.counters.analysis.roofs import Roofs
from kgauge.counters.analysis.verdict import Evidence, judge
from kgauge.counters.launches import Work
from kgauge.counters.metrics.overview import COMPUTE, DRAM, ISSUE, MEMORY, OCCUPANCY
from kgauge.counters.results import CountedKernel
from kgauge.cupti.kernel_names import short_name

ROOFS = Roofs(3e12, 60e12, 800e12)


def kernel(duration_us, blocks=1000):
    return Work("k", "kernel", duration_us, (blocks, 1, 1), (128, 1, 1))


def counted(duration_us, compute, memory, kind="kernel", issue=20):
    values = {COMPUTE: compute, MEMORY: memory, DRAM: memory, OCCUPANCY: 12, ISSUE: issue}
    return CountedKernel("k", values, kind, duration_us)


@pytest.mark.parametrize(
    "work, facts, bound, number",
    [
        ([kernel(100)], {"counted": [counted(100, 10, 88)]}, "memory", "88%"),
        ([kernel(100)], {"counted": [counted(100, 91, 65)]}, "compute", "91%"),
        ([kernel(100)], {"counted": [counted(100, 59, 30)]}, "latency", "occupancy is 12%"),
        ([kernel(100, 133)], {"counted": [counted(100, 50, 1, issue=97)]}, "idle SMs", "issue in 97%"),
        ([kernel(100, 1)], {"counted": [counted(100, 1, 1)]}, "latency", "1 block for 132 SMs"),
        ([kernel(90), kernel(10)], {"counted": [counted(90, 5, 90), counted(10, 99, 10)]}, "memory", "82%"),
        ([kernel(1.5)] * 50, {}, "launches", "50 launches"),
        ([kernel(10)] * 4, {"host_us": 400}, "launches", "40.0 µs of the 400.0 µs"),
        ([Work("Memcpy DtoD", "copy", 100, nbytes=150_000_000)], {}, "memory", "3,000 GB/s"),
        ([kernel(100)], {"nbytes": 270e6, "roofs": ROOFS}, "memory", "90%"),
        ([kernel(100)], {"flops": 72e9, "roofs": ROOFS, "counted": [counted(100, 30, 9, "graph")]}, "compute", "90%"),
        ([kernel(100, 1)], {}, "latency", "1 block"),
        ([kernel(100)], {"nbytes": 1e6, "roofs": ROOFS}, "unknown", "No verdict"),
        ([kernel(100)], {"counted": [counted(100, float("nan"), 9)]}, "unknown", "No verdict"),
        ([], {}, "unknown", "no work"),
    ],
)
def test_the_documented_rules(work, facts, bound, number):
    verdict = judge(Evidence(work, sum(item.duration_us for item in work), 132, **facts))
    assert verdict.bound == bound and number in verdict.sentence


@pytest.mark.parametrize(
    "threads, registers, shared_bytes, expected",
    [
        (256, 32, 0, (8, 100, "warps")),
        (32, 16, 0, (32, 50, "blocks")),
        (256, 33, 0, (6, 75, "registers")),
        (384, 168, 0, (1, 18.75, "registers")),
        (128, 32, 76 << 10, (2, 12.5, "shared memory")),
    ],
)
def test_occupancy_on_hopper(threads, registers, shared_bytes, expected):
    assert theoretical_occupancy(HOPPER, threads, registers, shared_bytes) == expected


def test_a_short_name_keeps_what_tells_kernels_apart():
    assert short_name("void at::native::(anonymous namespace)::scale<f(int), 4>(float*)") == "scale<f(int), 4>"
    assert short_name("x" * 100, 10) == "x" * 9 + "…"
