"""What the first `bench` and the first `tune` take with an empty cache, imports of kgauge's parts included."""

import multiprocessing
import os
import statistics
import tempfile
import time

import torch
from targets import target

import kgauge as kg

PROCESSES = 5


def in_parts(x, out, parts):
    for source, result in zip(x.chunk(parts), out.chunk(parts), strict=True):
        torch.sin(source, out=result)


def first_calls():
    with tempfile.TemporaryDirectory() as os.environ["KGAUGE_CACHE_DIR"]:
        x = torch.randn(1 << 20, device="cuda")
        out = x.sin()
        torch.cuda.synchronize()
        started = time.perf_counter()
        kg.bench(x.sin)
        benched = time.perf_counter()
        kg.tune(in_parts, {"parts": [1, 2, 4]}, (x, out))
        return benched - started, time.perf_counter() - benched, torch.cuda.get_device_name()


if __name__ == "__main__":
    # Neither CUDA nor any part of kgauge has started here, so each fork skips only the import of torch.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        benches, tunes, cards = zip(*(pool.apply(first_calls) for _ in range(PROCESSES)), strict=True)
    print(cards[0])
    for name, times, limit in (("bench", benches, 0.5), ("tune", tunes, 0.4)):
        figure = f"{statistics.median(times):.2f} s (median of {PROCESSES}, slowest {max(times):.2f})"
        target(f"the first {name} takes at most {limit} s", figure, statistics.median(times) <= limit)
