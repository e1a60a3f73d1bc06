import numpy as np
import pytest

import kgauge as kg

from processes import run_python


def run(body, *, threads=32, shared_bytes=1024, x=None):
    x = np.arange(256, dtype="f") if x is None else x
    source = f"""#include <kgauge/ptx.cuh>
    __global__ void k(float* x, const __grid_constant__ kg::TensorMap map) {{
      extern __shared__ __align__(128) float tile[];
      __shared__ kg::Barrier barrier;
      const bool first = threadIdx.x == 0;
      if (first) kg::barrier_init(&barrier, 1);
      __syncthreads();
      {body}
    }}"""
    kg.Kernel(source, "k").launch(1, threads, x, kg.TensorMap(x.reshape(16, 16), (2, 8)), shared_bytes=shared_bytes)
    return x


def test_a_copy_that_is_read_before_its_wait_gives_poison():
    x = run("""if (first) { kg::barrier_arrive_expect(&barrier, 64); kg::bulk_load(tile, x + 16, 64, &barrier);
               x[0] = tile[0]; kg::barrier_wait(&barrier, 0); x[1] = tile[0]; }""")
    assert np.isnan(x[0])
    assert x[1] == 16


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if (first) kg::tma_load_2d(tile + 4, &map, 0, 0, &barrier);", "not 128-byte aligned"),
        ("if (first) kg::tma_load_2d(x, &map, 0, 0, &barrier);", "not inside shared memory"),
        ("if (first) kg::tma_load_2d(tile, &map, 0, 0, &barrier);", "without waiting for an asynchronous load"),
        ("if (first) kg::tma_store_2d(&map, tile, 0, 0);", "without waiting for an asynchronous store"),
        ("if (first) kg::bulk_load(tile, x, 24, &barrier);", "24 bytes is no positive multiple of 16"),
        ("if (first) kg::bulk_load(tile, x + 1, 32, &barrier);", "global address is not 16-byte aligned"),
        (
            """if (first) { kg::barrier_arrive_expect(&barrier, 128); kg::tma_load_2d(tile, &map, 0, 0, &barrier); }
               kg::barrier_wait(&barrier, 0);""",
            "deadlock: 32 threads wait, the last of them at an mbarrier",
        ),
        ("if (first) __syncwarp(); else __syncthreads();", "deadlock"),
        ("tile[256] = 0;", "past the 1024 bytes of dynamic shared memory"),
        ("assert(threadIdx.x < 5);", r"assert\(threadIdx.x < 5\) failed"),
    ],
)
def test_what_the_hardware_would_refuse_is_an_error(body, message):
    with pytest.raises(kg.DeviceError, match=message):
        run(body)
    assert run("x[threadIdx.x] = -1;")[31] == -1


def test_static_shared_memory_starts_poisoned_in_every_block():
    x = np.zeros(2, "f")
    kg.Kernel("__global__ void k(float* x) { __shared__ float s; x[blockIdx.x] = s; s = 1; }", "k").launch(2, 1, x)
    assert np.isnan(x).all()


def test_threads_that_exit_do_not_hold_a_barrier():
    x = run(
        "if (threadIdx.x >= 40) return; x[0] = __syncthreads_count(1); x[1] = __popc(__ballot_sync(~0u, 1));",
        threads=64,
    )
    assert x[0] == 40
    assert x[1] in (8, 32)


@pytest.mark.parametrize(
    ("body", "construct"),
    [('asm volatile("membar.gl;");', r"line 8 .*inline PTX"), ("x[0] = __match_any_sync(~0u, 1);", "__match_any_sync")],
)
def test_a_construct_that_cannot_be_emulated_is_named(body, construct):
    with pytest.raises(kg.UnsupportedError, match=construct):
        run(body)


@pytest.mark.parametrize(
    ("array", "box", "message"),
    [
        (np.zeros(65, "f")[1:], (8,), "4 bytes past a 16-byte boundary"),
        (np.zeros((4, 6), "f"), (2, 4), "stride of 24 bytes"),
        (np.zeros((4, 8), "f"), (2, 6), "row of the box has 24 bytes"),
        (np.zeros((512, 8), "f"), (257, 4), "1 to 256"),
        (np.zeros((4,) * 6, "f"), (4,) * 6, "rank is 6"),
        (np.zeros((8, 8), "f").T, (4, 4), "not contiguous"),
    ],
)
def test_a_tensor_map_that_breaks_a_rule_is_refused(array, box, message):
    with pytest.raises(kg.InputError, match=message):
        kg.TensorMap(array, box)


def test_a_missing_compiler_is_named():
    code = "import kgauge as kg; kg.Kernel('__global__ void k() {}', 'k').launch(1, 1)"
    assert "SetupError: The sim platform needs a C++ compiler" in run_python("-c", code, env={"PATH": ""}).stderr
