"""Tunes a Triton matmul. It needs a GPU.

python examples/tune_triton_matmul.py             # tunes one shape, and prints what it found
kgauge tune run examples/tune_triton_matmul.py    # tunes every shape ahead of time
"""

import itertools

import torch
import triton
import triton.language as tl

import kgauge as kg

CONFIGS = [
    triton.Config({"BM": bm, "BN": bn, "BK": bk}, num_warps=warps, num_stages=stages)
    for bm, bn, bk, warps, stages in itertools.product((16, 64, 128), (32, 128), (64, 128), (4, 8), (2, 3))
]
SHAPES = [(512, 512, 512), (16, 4096, 4096), (256, 1024, 1024), (1024, 1024, 1024), (4096, 4096, 4096)]


@kg.autotune(CONFIGS, key=["M", "N", "K"])  # the one line that differs from triton.autotune
@triton.jit
def matmul_kernel(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """c = a @ b, for contiguous matrices whose N and K are multiples of 128."""
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    depth = tl.arange(0, BK)
    a_tile = a + rows[:, None] * K + depth[None, :]
    b_tile = b + depth[:, None] * N + columns[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for _ in range(0, K, BK):
        total = tl.dot(tl.load(a_tile, rows[:, None] < M, 0.0), tl.load(b_tile), total)
        a_tile += BK
        b_tile += BK * N
    tl.store(c + rows[:, None] * N + columns[None, :], total.to(tl.bfloat16), rows[:, None] < M)


def grid(meta):
    return triton.cdiv(meta["M"], meta["BM"]), meta["N"] // meta["BN"]


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    matmul_kernel[grid](a, b, c, m, n, k)
    return c


def matrices(m, n, k):
    return tuple(torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((m, k), (k, n)))


@kg.cases([{"m": m, "n": n, "k": k} for m, n, k in SHAPES])
def bench_matmul(m, n, k):
    if not torch.cuda.is_available():
        kg.skip("Triton needs a GPU")
    entries = {"torch": torch.matmul, "triton": matmul}
    return kg.Case(entries, args=matrices(m, n, k), flops=2 * m * n * k, check=kg.close())


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This example needs a GPU, and a build of torch with CUDA.")
    a, b = matrices(1024, 1024, 1024)
    assert kg.close()(matmul(a, b), a @ b)
    print(matmul_kernel.last_result or f"From the store: {matmul_kernel.best_config}")
