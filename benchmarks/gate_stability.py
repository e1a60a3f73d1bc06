"""Whether separate runs of an unchanged 20-row file pass `kgauge compare`. This file is that benchmark file too."""

import itertools
import multiprocessing
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from targets import target

import kgauge as kg
from kgauge.cli.app import main
from kgauge.suite.regression import FAILING, changes_between
from kgauge.suite.result_files import read_results

RUNS = 11


@kg.axes(count=[1 << 12, 1 << 16, 1 << 20, 1 << 22, 1 << 24])
def bench_pointwise(count):
    return kg.Case({"sin": torch.sin, "neg": torch.neg}, args=(torch.randn(count, device="cuda"),))


@kg.axes(rows=[16, 128, 1024, 4096, 16384])
def bench_softmax(rows):
    return kg.Case(torch.softmax, args=(torch.randn(rows, 1024, device="cuda"), -1))


@kg.axes(size=[256, 512, 1024, 2048, 4096])
def bench_matmul(size):
    a = torch.randn(size, size, device="cuda", dtype=torch.bfloat16)
    return kg.Case(torch.mm, args=(a, a))


def run_file(path):
    sys.argv = ["kgauge", "bench", __file__, "--quiet", "--json", str(path)]
    with open(path.with_suffix(".log"), "w") as sys.stderr:
        main()


def run_all(folder):
    results = []
    for index in range(RUNS):
        # CUDA has not started here, so each fork opens its own context, and skips only the import of torch.
        path = Path(folder, f"{index}.json")
        process = multiprocessing.get_context("fork").Process(target=run_file, args=(path,))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"A run failed:\n{path.with_suffix('.log').read_text()}")
        results.append(read_results(path))
    return results


def report(results):
    pairs = [changes_between(old, new, 0.05, None) for old, new in itertools.pairwise(results)]
    passed = sum(not any(change.verdict in FAILING for change in changes) for changes in pairs)
    changes = [change for changes in pairs for change in changes]
    unclear = sum(change.verdict == "unclear" for change in changes)
    worst = max(changes, key=lambda change: abs(change.ratio.value - 1))
    print(results[0].environment["device"])
    print(f"{unclear} of {len(changes)} rows are unclear; the worst is {worst.ratio.value - 1:+.1%}: {worst.label}")
    short = [abs(change.new_us - change.old_us) for change in changes if change.old_us < 10]
    print(
        f"{len(short)} rows are under 10 µs; they move by {statistics.median(short):.2f} µs, {max(short):.2f} at most"
    )
    target("ten pairs of runs all pass the 5% gate", f"{passed} of {len(pairs)} do", passed == len(pairs))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        report(run_all(scratch))
