"""A kernel with each fault that `kg.profile` finds, and its fix, in CUDA C++ and in Triton.

It is a benchmark file: try `kgauge profile benchmarks/planted.py -k spills`, or `kgauge explain`.
The line that a finding should name ends in "<- its code".
"""

from pathlib import Path

import torch
import triton
import triton.language as tl

import kgauge as kg

SOURCE = Path(__file__).with_suffix(".cu").read_text()


def sms():
    return torch.cuda.get_device_properties(0).multi_processor_count


def floats(count):
    x = torch.rand(count, device="cuda")
    return x, torch.zeros_like(x)


def pair(launch, *args):
    """`launch(fixed, *args)` as the entries "fault" and "fix"."""
    return kg.Case({"fault": lambda *a: launch(False, *a), "fix": lambda *a: launch(True, *a)}, args=args)


def cuda_pair(name, shape, *args):
    """`shape(fixed)` is the grid, the block, and perhaps the bytes of shared memory."""
    kernels = [kg.Kernel(SOURCE, f"{name}<{fixed}>") for fixed in ("false", "true")]

    def launch(fixed, *args):
        grid, block, shared_bytes = (*shape(fixed), 0)[:3]
        kernels[fixed].launch(grid, block, *args, shared_bytes=shared_bytes)

    return pair(launch, *args)


def bench_cuda_uncoalesced():
    return cuda_pair("scale_matrix", lambda _: (1 << 16, 256), *floats(1 << 24), 4096)


def bench_cuda_bank_conflicts():
    return cuda_pair("weigh_rows", lambda _: (1 << 12, 128), *floats(1 << 24), 64)


def bench_cuda_spills():
    return cuda_pair("many_sums", lambda _: (1 << 13, 256), *floats(1 << 21), 24)


def bench_cuda_divergence():
    return cuda_pair("by_parity", lambda _: (1 << 14, 256), *floats(1 << 22), 512)


def bench_cuda_tail_wave():
    n = (sms() + 1) * 1024
    return cuda_pair("long_chains", lambda fixed: (n // 128, 128) if fixed else (n // 1024, 1024), *floats(n), 20000)


def bench_cuda_small_grid():
    return cuda_pair("grid_stride", lambda fixed: (2 * sms() if fixed else 24, 1024), *floats(1 << 23), 1 << 23)


def bench_cuda_low_occupancy():
    return cuda_pair("reverse_blocks", lambda fixed: (1 << 16, 128, 2048 if fixed else 100_000), *floats(1 << 25))


def bench_cuda_float64():
    return cuda_pair("damp", lambda _: (1 << 16, 256), *floats(1 << 24))


def bench_cuda_atomic_contention():
    return cuda_pair("total", lambda _: (1 << 10, 1024), *floats(1 << 20))


def bench_cuda_barrier_wait():
    return cuda_pair("prepare_then_mix", lambda _: (1 << 12, 1024), *floats(1 << 22))


def bench_cuda_memory_latency():
    x = torch.randint(256, (1 << 27,), dtype=torch.uint8, device="cuda")
    sums = torch.zeros(2048 * sms(), dtype=torch.uint32, device="cuda")
    return cuda_pair("add_bytes", lambda _: (8 * sms(), 256), x, sums, len(x))


def bench_cuda_no_tensor_cores():
    a, b = torch.randn(2, 2048, 2048, dtype=torch.float16, device="cuda")
    return cuda_pair("product", lambda _: ((32, 32), 256), a, b, torch.zeros(2048, 2048, device="cuda"), 2048)


@triton.jit
def column_sums(x, y, N: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    tile = tl.load(x + rows[:, None] * N + columns[None, :])  # <- uncoalesced
    tl.store(y + tl.program_id(1) * N + columns, tl.sum(tile, 0))


def bench_triton_uncoalesced():
    def launch(fixed, x, y):
        columns = 32 if fixed else 1
        column_sums[8192 // columns, 8](x, y, 8192, 512, columns)

    return pair(launch, *floats(1 << 25))


@triton.jit
def look_up(x, y, STEP: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    table = tl.load(x + tl.program_id(0) * BLOCK + at)
    total = tl.zeros((BLOCK,), tl.float32)
    for k in range(16):
        total += tl.gather(table, (at * STEP + k) % BLOCK, 0)  # <- bank_conflicts
    tl.store(y + tl.program_id(0) * BLOCK + at, total)


def bench_triton_bank_conflicts():
    return pair(
        lambda fixed, x, y: look_up[(len(x) // 1024,)](x, y, 33 if fixed else 32, 1024, num_warps=32), *floats(1 << 23)
    )


@triton.jit
def settle_rows(x, y, rounds, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(x + at)
    state = row
    for _ in range(rounds):
        state = state * row + 0.25  # <- spills
    tl.store(y + at, state)


def bench_triton_spills():
    def launch(fixed, x, y):
        settle_rows[(len(x) // 8192,)](x, y, 50, 8192, num_warps=16 if fixed else 1)

    return pair(launch, *floats(1 << 24))


@triton.jit
def iterate(x, y, rounds, BLOCK: tl.constexpr):  # <- tail_wave
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + at)
    for _ in range(rounds):
        v = v * 0.5 + 0.25
    tl.store(y + at, v)


def bench_triton_tail_wave():
    def launch(fixed, x, y):
        block = 512 if fixed else 8192
        iterate[(len(x) // block,)](x, y, 2000, block, num_warps=4 if fixed else 32)

    return pair(launch, *floats((sms() + 4) * 8192))


@triton.jit
def scale_chunks(x, y, chunk, BLOCK: tl.constexpr):  # <- small_grid
    for start in range(0, chunk, BLOCK):
        at = tl.program_id(0) * chunk + start + tl.arange(0, BLOCK)
        tl.store(y + at, 2 * tl.load(x + at))


def bench_triton_small_grid():
    def launch(fixed, x, y):
        programs = 2048 if fixed else 16
        scale_chunks[(programs,)](x, y, len(x) // programs, 8192, num_warps=16)

    return pair(launch, *floats(1 << 24))


@triton.jit
def product_in_stages(a, b, c, N: tl.constexpr, TILE: tl.constexpr):  # <- low_occupancy
    rows, columns = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    sums = tl.zeros((TILE, TILE), tl.float32)
    for base in range(0, N, 128):
        k = base + tl.arange(0, 128)
        sums += tl.dot(tl.load(a + rows[:, None] * N + k), tl.load(b + k[:, None] * N + columns))
    tl.store(c + rows[:, None] * N + columns, sums)


def bench_triton_low_occupancy():
    def launch(fixed, a, b, c):
        product_in_stages[32, 32](a, b, c, 1024, 32, num_warps=2, num_stages=2 if fixed else 9)

    a, b = torch.randn(2, 1024, 1024, dtype=torch.float16, device="cuda")
    return pair(launch, a, b, torch.zeros(1024, 1024, device="cuda"))


@triton.jit
def soften(x, y, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + at).to(DTYPE)
    for _ in tl.static_range(6):
        v = tl.exp(-v)  # <- float64
    tl.store(y + at, v)


def bench_triton_float64():
    def launch(fixed, x, y):
        soften[(len(x) // 1024,)](x, y, tl.float32 if fixed else tl.float64, 1024)

    return pair(launch, *floats(1 << 24))


@triton.jit
def add_up(x, total, FIXED: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    v = tl.load(x + tl.program_id(0) * BLOCK + at)
    if FIXED:
        tl.atomic_add(total + tl.arange(0, 8), tl.sum(v.reshape(BLOCK // 8, 8), 0), sem="relaxed")
    else:
        tl.atomic_add(total + at % 8, v, sem="relaxed")  # <- atomic_contention


def bench_triton_atomic_contention():
    return pair(lambda fixed, x, y: add_up[(len(x) // 4096,)](x, y, fixed, 4096), *floats(1 << 22))


@triton.jit
def chunk_sums(x, y, chunk, BLOCK: tl.constexpr):
    sums = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, chunk, BLOCK):
        v = tl.load(x + tl.program_id(0) * chunk + start + tl.arange(0, BLOCK))  # <- memory_latency
        sums += v
    tl.store(y + tl.program_id(0), tl.sum(sums))


def bench_triton_memory_latency():
    def launch(fixed, x, y):
        chunk_sums[(16 * sms(),)](x, y, 1 << 16, 4096 if fixed else 128, num_warps=4)

    x, y = floats(16 * sms() << 16)
    return pair(launch, (100 * x).to(torch.int8), y[: 16 * sms()])


@triton.jit
def product(a, b, c, N: tl.constexpr, DTYPE: tl.constexpr):
    rows, columns = tl.program_id(0) * 128 + tl.arange(0, 128), tl.program_id(1) * 128 + tl.arange(0, 128)
    sums = tl.zeros((128, 128), tl.float32)
    for base in range(0, N, 32):
        k = base + tl.arange(0, 32)
        left, right = tl.load(a + rows[:, None] * N + k), tl.load(b + k[:, None] * N + columns)
        sums = tl.dot(left.to(DTYPE), right.to(DTYPE), sums, input_precision="ieee")  # <- no_tensor_cores
    tl.store(c + rows[:, None] * N + columns, sums)


def bench_triton_no_tensor_cores():
    def launch(fixed, a, b, c):
        product[16, 16](a, b, c, 2048, tl.float16 if fixed else tl.float32, num_warps=8)

    a, b = torch.randn(2, 2048, 2048, dtype=torch.float16, device="cuda")
    return pair(launch, a, b, torch.zeros(2048, 2048, device="cuda"))
