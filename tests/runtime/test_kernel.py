import ctypes
import pickle
import threading

import numpy as np
import pytest
import torch

import kgauge as kg

SCALE = """
template <class T> __global__ void scale(T* y, const T* x, T factor, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = factor * x[i];
}
"""

BLOCK_SUM = """
extern "C" __global__ void block_sum(float* total, const float* x) {
  extern __shared__ __align__(16) float partial[];
  __shared__ int warps;
  float value = x[blockIdx.x * blockDim.x + threadIdx.x];
  for (int step = 16; step; step /= 2) value += __shfl_down_sync(~0u, value, step);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
  if (threadIdx.x == 33) warps = blockDim.x / 32;
  __syncthreads();
  if (threadIdx.x < warps) atomicAdd(total, partial[threadIdx.x]);
}
"""

TMA_COPY = """
#include <kgauge/ptx.cuh>
__global__ void corner(float* y, const __grid_constant__ kg::TensorMap map) {
  __shared__ __align__(128) float tile[4 * 8];
  __shared__ kg::Barrier barrier;
  if (threadIdx.x == 0) {
    kg::barrier_init(&barrier, 1);
    kg::barrier_arrive_expect(&barrier, sizeof tile);
    kg::tma_load_2d(tile, &map, 8, 4, &barrier);
  }
  __syncthreads();
  kg::barrier_wait(&barrier, 0);
  y[threadIdx.x] = tile[threadIdx.x];
}
"""


@pytest.fixture(scope="module")
def scale():
    return kg.Kernel(SCALE, "scale<float>")


def test_a_kernel_writes_into_the_callers_own_array(backend, scale):
    x, y = backend.put(np.arange(300, dtype="f")), backend.put(np.zeros(302, "f"))
    scale.launch(3, 128, y[2:], x, 2, 300)
    np.testing.assert_array_equal(backend.get(y), [0, 0, *range(0, 600, 2)])


def test_shared_memory_shuffles_barriers_and_atomics(backend):
    total = backend.put(np.zeros(1, "f"))
    kg.Kernel(BLOCK_SUM, "block_sum").launch(
        4, 128, total, backend.put(np.arange(512, dtype="f")), shared_bytes=100_000
    )
    assert backend.get(total)[0] == 511 * 512 / 2


def test_tma_fills_with_zeros_past_the_edge(backend):
    x, y = np.arange(6 * 12, dtype="f").reshape(6, 12), backend.put(np.ones(32, "f"))
    kg.Kernel(TMA_COPY, "corner").launch(1, 32, y, kg.TensorMap(backend.put(x), (4, 8)))
    np.testing.assert_array_equal(backend.get(y).reshape(4, 8), np.pad(x[4:, 8:], ((0, 2), (0, 4))))


def test_structs_defines_and_half_precision(device):
    class Affine(ctypes.Structure):
        _fields_ = (("scale", ctypes.c_float), ("shift", ctypes.c_double))

    source = """
    #include <cuda_bf16.h>
    struct Affine { float scale; double shift; };
    __global__ void apply(__nv_bfloat16* x, Affine a, bool on) {
      if (on) x[threadIdx.y] = __float2bfloat16(__bfloat162float(x[threadIdx.y]) * a.scale + a.shift + EXTRA);
    }"""
    x = torch.arange(4, dtype=torch.bfloat16, device=device)
    kg.Kernel(source, "apply", defines={"EXTRA": 10}).launch(1, (1, 4), x, Affine(2, 1), True)
    assert x.tolist() == [11, 13, 15, 17]


def test_any_dlpack_array_is_seen_without_a_copy(device, scale):
    class OnlyDLPack:
        def __init__(self, tensor):
            self.__dlpack_device__ = tensor.__dlpack_device__
            self._tensor = tensor

        def __dlpack__(self, **options):
            return self._tensor.__dlpack__(**options)

    x, y = torch.arange(8.0, device=device), torch.zeros(8, device=device)
    scale.launch(1, 8, OnlyDLPack(y), OnlyDLPack(x), 3.0, 8)
    assert torch.equal(y, 3 * x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y, x: (y, x, 2.0), "takes 4 arguments .* but 3 were given"),
        (lambda y, x: (y, x, np.float64(2), 4), "Argument 2 .* must be float32, but is a float64 of 8 bytes"),
        (lambda y, x: (y, x, np.int32(2), 4), "Argument 2 .* must be float32, but is a int32"),
        (lambda y, x: (y, x, 2.0, 4.5), "Argument 3 .* must be int32, but is the float 4.5"),
        (lambda y, x: (y, x, 2.0, 2**31), "out of its range"),
        (lambda y, x: (y, x.double(), 2.0, 4), "pointer to float32, but is an array of float64"),
        (lambda y, x: (y, x.int(), 2.0, 4), "pointer to float32, but is an array of int32"),
        (lambda y, x: (y, 4, 2.0, 4), "must be a pointer"),
        (lambda y, x: (y, x, x, 4), "must be float32, but is an array"),
        (lambda y, x: (y, x, "2", 4), "but is a str"),
    ],
)
def test_arguments_that_do_not_match_are_refused(device, scale, change, message):
    y, x = torch.zeros(4, device=device), torch.ones(4, device=device)
    with pytest.raises(kg.InputError, match=message):
        scale.launch(1, 4, *change(y, x))
    assert not y.any()


def test_a_read_only_array_may_only_be_read(scale):
    frozen, y = np.ones(4, "f"), np.zeros(4, "f")
    frozen.flags.writeable = False
    scale.launch(1, 4, y, frozen, 2.0, 4)
    with pytest.raises(kg.InputError, match="read-only"):
        scale.launch(1, 4, frozen, y, 2.0, 4)


@pytest.mark.parametrize(("grid", "block"), [(1, 2048), (1, (32, 64)), (-1, 1), ((1, 70000), 1), (1.5, 1), (1, 0)])
def test_a_launch_shape_past_the_limits_is_refused(scale, grid, block):
    with pytest.raises(kg.InputError, match=r"grid|block"):
        scale.launch(grid, block, np.zeros(1, "f"), np.zeros(1, "f"), 1.0, 1)


def test_a_compile_error_gives_the_message_and_the_line(device):
    with pytest.raises(kg.CompileError, match=r"line 3: .*missing_name") as caught:
        kg.Kernel("\n__global__ void k(int* x) {\n  *x = missing_name;\n}", "k").compile(torch.zeros(1, device=device))
    assert caught.value.line == 3


def test_a_wrong_kernel_name_is_named(device):
    with pytest.raises(kg.CompileError, match="no single __global__ function named other"):
        kg.Kernel("__global__ void k() {}", "other").compile(torch.zeros(1, device=device))


@pytest.mark.parametrize("options", [{"name": "k; int x"}, {"defines": {"A B": 1}}, {"defines": {"A": "1\n#error"}}])
def test_text_that_would_become_code_is_refused(options):
    with pytest.raises(kg.InputError):
        kg.Kernel(**{"source": "__global__ void k() {}", "name": "k", **options})


def test_a_kernel_survives_pickling_and_runs_from_other_threads(device, scale):
    copy, x = pickle.loads(pickle.dumps(scale)), torch.ones(64, device=device)
    outputs = [torch.zeros(64, device=device) for _ in range(4)]
    threads = [threading.Thread(target=copy.launch, args=(2, 32, y, x, i, 64)) for i, y in enumerate(outputs)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [y.sum().item() for y in outputs] == [0, 64, 128, 192]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_ptx_needs_no_gpu(scale, arch):
    assert f".target {arch}" in scale.ptx(arch)


@pytest.mark.gpu
def test_mixed_devices_are_refused(scale):
    with pytest.raises(kg.InputError, match="different devices: the CPU and cuda:0"):
        scale.launch(1, 4, torch.zeros(4, device="cuda"), torch.zeros(4), 1.0, 4)


@pytest.mark.gpu
def test_a_first_launch_inside_a_capture_lands_on_the_current_stream():
    x, y, graph = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kg.Kernel(SCALE, "scale<float>", defines={"FRESH": 1}).launch(1, 4, y, x, 5.0, 4, pdl=True)
    assert not y.any()
    graph.replay()
    assert y.tolist() == [5] * 4


@pytest.mark.gpu
def test_a_cluster_launch_groups_blocks():
    source = '__global__ void k(int* y) { asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(y[blockIdx.x])); }'
    y = torch.zeros(4, dtype=torch.int32, device="cuda")
    kg.Kernel(source, "k").launch(4, 1, y, cluster=2)
    assert y.tolist() == [0, 1, 0, 1]
