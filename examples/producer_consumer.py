"""Scopes in a kernel that nvcc builds: with too few stages, the consumer warps wait. It needs a GPU, nvcc and torch."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import kgauge as kg

BLOCKS, THREADS, TILES, TILE = 132, 160, 128, 1024


def build(arch: str = "native") -> ctypes.CDLL:
    flags = [f"-arch={arch}", "-O3", "-shared", "-Xcompiler", "-fPIC", "-DKG_TRACE", f"-I{kg.include_dir()}"]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "pipeline.so")
        subprocess.run(["nvcc", *flags, Path(__file__).with_suffix(".cu"), "-o", library], check=True)
        return ctypes.CDLL(str(library))


def traced_run(library: ctypes.CDLL, stages: int) -> kg.Trace:
    import torch

    x, sums = torch.rand(BLOCKS, TILES, TILE, device="cuda"), torch.empty(BLOCKS, 128, device="cuda")
    with kg.trace() as t:
        scopes = kg.scope_buffer(BLOCKS, THREADS, name="pipeline")
        x_at, sums_at, scopes_at = (ctypes.c_void_p(memory.data_ptr()) for memory in (x, sums, scopes))
        if status := library.launch(BLOCKS, x_at, sums_at, TILES, stages, scopes_at):
            raise RuntimeError(f"The launch failed with CUDA error {status}.")
    torch.testing.assert_close(sums, x.view(BLOCKS, -1, 128).sum(1) / 2, rtol=1e-3, atol=0)
    return t


if __name__ == "__main__":
    if kg.current_platform() != "cuda":
        raise SystemExit("This example needs a GPU.")
    pipeline = build()
    for stages in (1, 2, 4):
        summary = traced_run(pipeline, stages).summary()
        print(summary)
        print(f"{stages} stages: consumers wait {summary.kernels['pipeline'].shares['consumer']['wait for data']:.0%}")
