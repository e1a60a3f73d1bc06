"""The counters' targets, beside Nsight Compute. Run it on a GPU. Names of parts as arguments pick those.

It is also a benchmark file: `kgauge explain benchmarks/counters.py` shows one call for each verdict.
"""

import csv
import itertools
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch
from targets import target

import kgauge as kg
from kgauge.counters.metrics.overview import DRAM_READ, INSTRUCTIONS, OVERVIEW, label
from kgauge.measure.sampler.harness import flusher_on
from kgauge.runtime.selection import default_platform
from kgauge.suite.benchmark_file import load_points

SOURCE = """
extern "C" __global__ void copy(const float4* from, float4* to) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  to[i] = from[i];
}

extern "C" __global__ void chase(float* x) {
  float value = x[threadIdx.x];
  for (int i = 0; i < 20000; i++) value = fmaf(value, 0.5f, 1.0f);
  x[threadIdx.x] = value;
}
"""
COPY, CHASE = kg.Kernel(SOURCE, "copy"), kg.Kernel(SOURCE, "chase")
CACHES = ("cold", "warm")
# Replaying one kernel, ncu saves and restores memory between passes, which changes what L2 holds. With a process for
# each pass it leaves L2 alone, so both tools find it as the flush, or the call before, has left it.
SAME_CACHE_CONTROL = "--cache-control none --replay-mode application"
VERDICTS = {"large_copy": "memory", "large_matmul": "compute", "one_block": "idle SMs", "tiny_launches": "launches"}


def bench_large_copy():
    a = torch.randn(1 << 27, device="cuda")
    entries = {"kernel": lambda a, b: COPY.launch(a.numel() // 1024, 256, a, b), "memcpy": lambda a, b: b.copy_(a)}
    return kg.Case(entries, args=(a, torch.empty_like(a)), nbytes=2 * a.nbytes)


def bench_large_matmul():
    a, b = torch.randn(2, 4096, 4096, dtype=torch.bfloat16, device="cuda")
    return kg.Case(torch.matmul, args=(a, b))


def bench_one_block():
    return kg.Case({"chase": lambda x: CHASE.launch(1, 128, x)}, args=(torch.ones(128, device="cuda"),))


def bench_tiny_launches():
    def chain(x):
        for _ in range(20):
            x.add_(1)

    return kg.Case(chain, args=(torch.ones(256, device="cuda"),))


def compared_calls():
    reduction = kg.Case(torch.sum, args=(torch.randn(1 << 20, device="cuda"),))
    cases = {"copy": bench_large_copy(), "matmul": bench_large_matmul(), "reduction": reduction}
    return {name: (next(iter(case._named().values())), case.args) for name, case in cases.items()}


def run_under_ncu(caches):
    for cache in caches:
        for fn, args in compared_calls().values():
            fn(*args)
            fn(*args)
            if cache == "cold":
                flusher_on(default_platform())(0)
            torch.cuda.synchronize()
            with torch.cuda.profiler.profile():
                fn(*args)
                torch.cuda.synchronize()


def ask_ncu(options, caches):
    """Its values for each kernel in turn, and how long it took."""
    command = ["ncu", "--clock-control", "none", *options.split(), "--profile-from-start", "off", "--csv"]
    command += ["--print-units", "base", "--metrics", ",".join(OVERVIEW)]
    command += [sys.executable, __file__, "--under-ncu", *caches]
    started = time.perf_counter()
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    kernels = {}
    for row in csv.DictReader(line for line in output.splitlines() if line.startswith('"')):
        kernels.setdefault(row["ID"], {})[row["Metric Name"]] = float(row["Metric Value"].replace(",", ""))
    return list(kernels.values()), time.perf_counter() - started


def side_by_side(theirs, caches):
    """Prints both tools' values for each call, and gives the largest gap between their percentages."""
    calls = itertools.product(caches, compared_calls().items())
    for (cache, (name, (fn, args))), expected in zip(calls, theirs, strict=True):
        ours = kg.count(fn, args, cache=cache)[0].values
        print(f"      {name}, {cache}, kgauge/ncu:", *(f"{ours[m]:.2f}/{expected[m]:.2f}" for m in OVERVIEW))
        yield f"{name}, {cache}", *max((abs(ours[m] - expected[m]), m) for m in OVERVIEW if m != INSTRUCTIONS)


def against_ncu():
    if not shutil.which("ncu"):
        return target("within 3 points of ncu", "ncu is not on PATH", False)
    print(f"ncu {SAME_CACHE_CONTROL}")
    for name, gap, metric in side_by_side(ask_ncu(SAME_CACHE_CONTROL, CACHES)[0], CACHES):
        target(f"{name}: within 3 points of ncu", f"{gap:.2f} at worst, in {label(metric)}", gap <= 3)
    theirs, seconds = ask_ncu("--cache-control all", ["cold"])
    print(f"ncu with its own cache control took {seconds:.1f} s for three kernels, its process's start included")
    for name, gap, metric in side_by_side(theirs, ["cold"]):
        print(f"      {name}: {gap:.2f} points at worst, in {label(metric)}")


def bytes_and_speed():
    fn, args = compared_calls()["copy"]
    error = kg.count(fn, args, metrics=[DRAM_READ])[0].values[DRAM_READ] / args[0].nbytes - 1
    target("DRAM bytes read within 2% of a 512 MiB array", f"{error:+.3%}", abs(error) <= 0.02)
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        passes = kg.count(fn, args).passes
        seconds.append(time.perf_counter() - started)
    target("a warm overview within 1 s", f"{max(seconds[1:]):.2f} s, {passes} passes", max(seconds[1:]) <= 1)


def live_mode():
    tally = torch.zeros(1, device="cuda").add_(0)
    with kg.trace(metrics="live") as t:
        started = time.perf_counter()
        for _ in range(1000):
            tally.add_(1)
        each_ms = time.perf_counter() - started
    ranges, runs = len(t.counters()), int(tally.item())
    figure = f"{ranges} ranges, {runs} runs, {each_ms:.2f} ms a launch"
    target("1,000 live launches give 1,000 ranges and run once", figure, ranges == runs == 1000)


def verdicts():
    from kgauge.explain.gather import gather

    findings = gather("counters.py", load_points(Path(__file__)), default_platform())
    print(findings.roofs, findings.missing or "")
    for point in findings.points:
        for entry in point.entries:
            right = entry.verdict is not None and entry.verdict.bound == VERDICTS[point.benchmark]
            figure = f"{entry.verdict.sentence if entry.verdict else entry.message} {entry.missing or ''}"
            target(f"{point.benchmark} ({entry.name}) is bound by {VERDICTS[point.benchmark]}", figure, right)
    return findings


if __name__ == "__main__":
    if sys.argv[1:2] == ["--under-ncu"]:
        run_under_ncu(sys.argv[2:])
    else:
        print(default_platform().description)
        for part in (against_ncu, bytes_and_speed, live_mode, verdicts):
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part()
