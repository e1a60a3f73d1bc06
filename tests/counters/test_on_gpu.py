import itertools
import json

import pytest

import kgauge as kg
from kgauge.counters.analysis.occupancy import limits_of, theoretical_occupancy
from kgauge.counters.metrics.overview import COMPUTE, DRAM, DRAM_READ
from kgauge.errors import CountersError
from kgauge.runtime.selection import default_platform

from processes import ROOT, run_python

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    import torch

    return torch


def test_a_large_array_is_read_once_and_changed_once(torch):
    x = torch.ones(1 << 26, device="cuda")
    (kernel,) = kg.count(lambda x: x.mul_(2), (x,), metrics=[DRAM_READ, DRAM, COMPUTE])
    assert kernel.values[DRAM_READ] == pytest.approx(x.nbytes, rel=0.02)
    assert kernel.values[DRAM] > 70 > kernel.values[COMPUTE] and "elementwise" in kernel.name
    assert x.min() == x.max() == 2


def test_a_graph_launch_is_one_range(torch):
    x, graph = torch.ones(1 << 26, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.sin_().cos_()
    (launch,) = kg.count(graph.replay, metrics=[DRAM_READ])
    assert launch.kind == "graph" and launch.values[DRAM_READ] == pytest.approx(2 * x.nbytes, rel=0.1)


def test_kernels_that_differ_are_refused_and_the_next_count_works(torch):
    x = torch.ones(1024, device="cuda")
    steps = itertools.chain([x.sin] * 5, itertools.repeat(x.cos))
    with pytest.raises(CountersError, match="differ between passes"):
        kg.count(lambda: next(steps)())
    assert len(kg.count(x.sin, metrics=[DRAM_READ])) == 1


def test_occupancy_agrees_with_the_driver():
    platform = default_platform()
    source = 'extern "C" __global__ void k(float* x) { float r[N]; for (int i = 0; i < N; i++) r[i] = x[i * 99]; __syncthreads(); for (int i = 0; i < N; i++) x[i] = r[i]; }'  # noqa: E501
    for n in (4, 60):
        function = kg.Kernel(source, "k", defines={"N": n})._function_on(platform)
        for threads, shared in itertools.product((32, 96, 200, 512), (0, 7000, 40000)):
            ask = platform.api.cuOccupancyMaxActiveBlocksPerMultiprocessor
            ours = theoretical_occupancy(limits_of(platform), threads, function.attribute("NUM_REGS"), shared)
            assert ours.blocks_per_sm == platform.context.call("ask", ask, function.handle, threads, shared)


@pytest.fixture(scope="module")
def in_a_new_process():
    """torch.profiler changes a process for good, so what comes before and after it needs a process of its own."""
    done = run_python(ROOT / "tests/counters/take_turns.py", env={"KGAUGE_PLATFORM": "cuda"})
    assert done.returncode == 0, done.stdout + done.stderr
    lines = (json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))
    return {name: found for line in lines for name, found in line.items()}


@pytest.mark.parametrize("part", ["launches", "launches after torch.profiler"])
def test_1000_launches_give_1000_ranges_and_run_once(in_a_new_process, part):
    assert in_a_new_process[part] == {"ranges": 1000, "runs": 1000}


def test_graphs_among_kernels_and_zones(in_a_new_process):
    unbroken = {"traced in kernel mode": 4, "traced in zone mode": 4, "runs": 4}
    ranges = {"kernel": ["kernel"] * 2, "zone": ["zone", "graph", "zone"], "count": ["kernel", "graph", "kernel"]}
    assert in_a_new_process["graphs"] == unbroken | ranges
    assert in_a_new_process["graphs after torch.profiler"].items() >= unbroken.items()


def test_each_zone_has_its_own_values_and_keeps_its_overlap(in_a_new_process):
    assert in_a_new_process["zones"] == {"reads": [n % 3 + 1 for n in range(70)], "overlap": True}


def test_the_tools_take_turns_in_any_order_and_after_failures(in_a_new_process):
    assert in_a_new_process["turns"] == in_a_new_process["profile"] == []
