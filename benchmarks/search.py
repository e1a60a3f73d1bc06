"""Replays kg.search on brute-forced spaces of real kernels. It needs no GPU.

    python benchmarks/search.py DIRECTORY

DIRECTORY holds one .csv.gz per space: a column per parameter, then time_ms (empty where the config failed) and status.
A combination with no row is not allowed. The figures in docs/tune.md use four spaces converted from
AutoTuningAssociation/benchmark_hub, commit 8eeb99e (MIT licence, DOI 10.5281/zenodo.15364124).
"""

import argparse
import csv
import gzip
import statistics
import time
from pathlib import Path

from targets import target

import kgauge as kg

TARGETS = {100: 1.08, 200: 1.01}  # evaluations: best found over the optimum
TARGET_MS = 10


def read_space(path):
    with gzip.open(path, "rt", newline="") as file:
        header, *rows = csv.reader(file)
    times = {tuple(map(int, row[:-2])): float(row[-2]) if row[-2] else None for row in rows}
    return {name: sorted({point[at] for point in times}) for at, name in enumerate(header[:-2])}, times


def replay(space, times, seed):
    start = time.perf_counter()
    result = kg.search(
        space,
        lambda config: times[tuple(config.values())],
        constraint=lambda config: tuple(config.values()) in times,
        max_trials=max(TARGETS),
        seed=seed,
    )
    ms = 1e3 * (time.perf_counter() - start) / len(result.trials)
    optimum = min(filter(None, times.values()))
    return [*(min(t.cost for t in result.trials[:count] if t.cost) / optimum for count in TARGETS), ms]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    if options.directory is None:
        print("NOT RUN  the search benchmark needs the directory of its spaces; see --help")
        return
    paths = sorted(options.directory.glob("*.csv.gz"))
    if not paths:
        parser.error(f"{options.directory} holds no .csv.gz file")
    means = []
    for path in paths:
        space, times = read_space(path)
        runs = [replay(space, times, options.first_seed + seed) for seed in range(options.seeds)]
        means.append([statistics.fmean(column) for column in zip(*runs, strict=True)])
        print(f"{path.name:32} {means[-1][0]:.3f}×  {means[-1][1]:.3f}×  {means[-1][2]:.1f} ms", flush=True)
    *ratios, ms = (statistics.fmean(column) for column in zip(*means, strict=True))
    for (count, limit), ratio in zip(TARGETS.items(), ratios, strict=True):
        target(
            f"{limit}× the optimum after {count} evaluations, {options.seeds} seeds", f"{ratio:.3f}×", ratio <= limit
        )
    target(f"under {TARGET_MS} ms of search per evaluation", f"{ms:.1f} ms", ms < TARGET_MS)


if __name__ == "__main__":
    main()
