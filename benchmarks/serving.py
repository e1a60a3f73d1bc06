"""A million fused calls from eight threads over changing shapes: right results, and flat memory."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from targets import target

import kgauge as kg

THREADS, CALLS, PHASES, CHAIN = 8, 1_000_000, 5, 125
count_up = kg.fuse(lambda x, step, k: x + step * k)


def serve(seed):
    """Each call feeds the next, so the end of a chain checks all of it. Most chains bring a shape never seen before."""
    rng, wrong = random.Random(seed), 0
    for _ in range(CALLS // THREADS // PHASES // CHAIN):
        x = torch.zeros(rng.randint(2, 64), rng.randint(8, 2000), device="cuda")
        step = torch.ones(x.shape[1], device="cuda")
        for k in range(CHAIN):
            x = count_up(x, step, float(k))
        wrong += not (x == CHAIN * (CHAIN - 1) // 2).all().item()
    return wrong


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def main():
    wrong, host, device, start = 0, [], [], time.perf_counter()
    with ThreadPoolExecutor(THREADS) as pool:
        for phase in range(PHASES):
            wrong += sum(pool.map(serve, range(phase * THREADS, (phase + 1) * THREADS)))
            host.append(resident_mib())
            print(f"fifth {phase + 1}: {time.perf_counter() - start:.0f} s, {wrong} wrong", flush=True)
            device.append(torch.cuda.memory_reserved() / 2**20)
    print(f"{torch.cuda.get_device_name()}: {CALLS:,} calls in {time.perf_counter() - start:.0f} s")
    target("every chain of calls is right", f"{wrong} wrong", wrong == 0)
    for name, sizes in (("host", host), ("GPU", device)):
        figure = "MiB after each fifth: " + ", ".join(f"{size:.0f}" for size in sizes)
        target(f"{name} memory grows by under 8 MiB after the second fifth", figure, sizes[-1] - sizes[1] < 8)


if __name__ == "__main__":
    main()
