"""`profile` on a GPU, with each library. benchmarks/profile.py has a kernel for each finding."""

import pytest

import kgauge as kg
from kgauge.counters.metrics.overview import DRAM_READ

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")

GATHER = """extern "C" __global__ void gather(const float* x, const int* at, float* y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  y[i] = x[at[i]];
}"""
N = 1 << 24


def test_cupy_in_turn_with_every_other_tool():
    cupy = pytest.importorskip("cupy")
    kernel, x = cupy.RawKernel(GATHER, "gather", options=("-lineinfo",)), cupy.ones(N, "float32")
    args = x, cupy.arange(N, dtype="int32").reshape(4096, 4096).T.copy(), x.copy()

    def gather():
        kernel((N // 256,), (256,), args)

    def by_torch_profiler():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recorded:
            gather()
            torch.cuda.synchronize()
        return [event.device_time for event in recorded.events() if event.name == "gather"]

    for _ in range(2):
        with kg.trace(metrics="live") as t:
            gather()
        assert len(t.counters()) == len(by_torch_profiler()) == 1
        (found,) = kg.profile(gather)
        assert (found.findings[0].code, found.findings[0].text) == ("uncoalesced", "y[i] = x[at[i]];")
        with kg.trace() as t:
            gather()
        assert t.summary()["gather"].total_us == pytest.approx(kg.bench(gather).median_us, rel=0.3)
        assert kg.count(gather, metrics=[DRAM_READ])[0].values[DRAM_READ] > 2 * x.nbytes * 0.98


def test_a_kernel_is_counted_on_the_indices_that_an_earlier_one_wrote():
    kernel, x = kg.Kernel(GATHER, "gather"), torch.ones(N, device="cuda")
    at = torch.arange(N, dtype=torch.int32, device="cuda") % 1024

    def call(at, y):
        at.mul_(8)  # a sector for each thread
        kernel.launch(N // 256, 256, x, at, y)
        at.mul_(0)

    multiply, gather = kg.profile(call, (at, x.clone()))
    line = max(gather.lines, key=lambda line: line.sectors)
    assert (line.line, line.sectors, line.ideal_sectors) == (3, N + 2 * N // 8, 3 * N // 8)
    assert multiply.launches == 2 and sum(line.sectors for line in multiply.lines) == 2 * N // 8


def test_a_graph_that_was_captured_earlier():
    kernel, x, graph = kg.Kernel(GATHER, "gather"), torch.ones(N, device="cuda"), torch.cuda.CUDAGraph()
    args = x, torch.arange(N, dtype=torch.int32, device="cuda").reshape(4096, 4096).T.contiguous(), x.clone()
    kernel.launch(N // 256, 256, *args)
    with torch.cuda.graph(graph):
        kernel.launch(N // 256, 256, *args)
    (found,) = kg.profile(graph.replay)
    assert (found.findings[0].code, found.findings[0].line, found.lines[0].line) == ("uncoalesced", 3, 3)
