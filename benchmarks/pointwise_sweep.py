"""Sweeps each schedule's block and tile sizes. The defaults in fusion/schedule rest on it."""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from pointwise_suite import all_cases, back_to_back_us

import kgauge as kg
from kgauge.fusion.schedule.base import Knobs
from kgauge.runtime.selection import default_platform

SWEEP = {
    "vector": [Knobs(threads, unroll) for threads in (128, 256, 512) for unroll in (1, 2, 4)],
    "bulk": [Knobs(128, tile) for tile in (None, 2048, 4096, 8192)],
    "tma": [Knobs(128, tile) for tile in (None, 2048, 4096)] + [Knobs(128, 4096, tma_store=True)],
    "transpose": [Knobs(threads, side) for threads in (128, 256, 512) for side in (64, 128)],
}


def variants(function, args):
    found = {"auto": kg.fuse(function), "auto without PDL": kg.fuse(function, pdl=False)}
    for schedule, choices in SWEEP.items():
        for knobs in choices:
            fused = kg.Fused(function, found["auto"]._options._replace(schedule=schedule, knobs=knobs))
            try:
                fused.plan(*args)
            except kg.ScheduleError:
                continue
            found[f"{schedule} {knobs.threads}/{knobs.tile}{'+store' * knobs.tma_store}"] = fused
    with ThreadPoolExecutor() as pool:
        list(pool.map(default_platform().load, [fused.plan(*args)._program for fused in found.values()]))
    return found


def main():
    print(torch.cuda.get_device_name(), "µs per call, back to back; threads/tile")
    for case in all_cases([int(size) for size in sys.argv[1:]] or (1, 8, 64)):
        torch.cuda.empty_cache()
        sets = case.argument_sets()
        times = back_to_back_us(variants(case.function, sets[0]), sets, rounds=3)
        print(f"{case.name}: " + "; ".join(f"{name} {time:.2f}" for name, time in times.items()), flush=True)


if __name__ == "__main__":
    main()
