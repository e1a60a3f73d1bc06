"""The most that this card does, measured: memory bandwidth, float32 arithmetic and tensor-core arithmetic."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from kgauge.measure.bench import bench
from kgauge.runtime.arrays.libraries import current_stream
from kgauge.runtime.kernel import Kernel
from kgauge.runtime.platform import Platform

_COPY_BYTES = 512 << 20
_FMA_ROUNDS, _FMA_PER_ROUND, _THREADS = 64, 256, 256
_MATMUL_SIZE = 8192


class Roofs(NamedTuple):
    bytes_per_s: float
    float32_flops: float
    tensor_flops: float | None  # None without torch or CuPy, whose matmul measures it


def measure_roofs(platform: Platform) -> Roofs:
    matmul = _matmul(platform)
    return Roofs(_copy_rate(platform), _fma_rate(platform), _rate(matmul, 2 * _MATMUL_SIZE**3) if matmul else None)


def _rate(work: Callable[[], Any], amount: float) -> float:
    # Briefly, since a roof is what the card does before its power limit bites.
    return amount / bench(work, max_time_s=0.02, cache="warm", mode="loop").median_us * 1e6


def _copy_rate(platform: Platform) -> float:
    source, target = platform.allocate(_COPY_BYTES), platform.allocate(_COPY_BYTES)
    stream = current_stream(platform.device)
    platform.fill(source.pointer, 0x5A, _COPY_BYTES, stream)
    return _rate(lambda: platform.copy(target.pointer, source.pointer, _COPY_BYTES, stream), 2 * _COPY_BYTES)


def _fma_rate(platform: Platform) -> float:
    kernel = Kernel(Path(__file__).with_suffix(".cu").read_text(), "kg_roof_fma")
    blocks = 32 * platform.info.sm_count
    out = platform.allocate(4 * blocks * _THREADS)
    flops = 2 * blocks * _THREADS * _FMA_ROUNDS * _FMA_PER_ROUND
    return _rate(lambda: kernel.launch(blocks, _THREADS, out, 0.5, _FMA_ROUNDS), flops)


def _matmul(platform: Platform) -> Callable[[], Any] | None:
    """A 16-bit product of random matrices, since zeros draw less power and so run faster than real data."""
    device, shape = platform.device, (_MATMUL_SIZE, _MATMUL_SIZE)
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        seeded = torch.Generator(f"cuda:{device}")
        # Turing's tensor cores have no bfloat16.
        dtype = torch.bfloat16 if platform.info.compute_capability >= 80 else torch.float16
        a, b = torch.randn(2, *shape, generator=seeded, dtype=dtype, device=f"cuda:{device}")
    elif cupy := sys.modules.get("cupy"):
        a, b = cupy.random.default_rng(0).standard_normal((2, *shape), dtype="float32").astype("float16")
    else:
        return None
    return lambda: a @ b
