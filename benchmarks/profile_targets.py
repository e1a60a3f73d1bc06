"""What `python benchmarks/profile.py` runs. Names of parts as arguments pick those."""

import argparse
import collections
import csv
import gzip
import math
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import planted
import torch
from targets import target

import kgauge as kg
from kgauge.counters import profile as profiling
from kgauge.measure.sampler.harness import flusher_on
from kgauge.runtime.selection import default_platform

PLANTED = [name.removeprefix("bench_") for name in vars(planted) if name.startswith("bench_")]
BESIDE_NCU = ("cuda_uncoalesced", "cuda_bank_conflicts", "triton_uncoalesced")
NCU_COLUMNS = {
    "sectors": "L2 Theoretical Sectors Global",
    "ideal_sectors": "L2 Theoretical Sectors Global Ideal",
    "wavefronts": "L1 Wavefronts Shared",
    "ideal_wavefronts": "L1 Wavefronts Shared Ideal",
}
NCU = "ncu --set full --clock-control none --profile-from-start off"
NCU_SAMPLES = "Warp Stall Sampling (All Samples)"
COPY = """extern "C" __global__ void copy(const float4* from, float4* to) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  to[i] = from[i];
}"""

profiles, seconds, recordings = {}, {}, {}


def profiled(name, fn, args=()):
    """Each call once, whichever part asks first. The recordings are kept for --save."""
    if name not in profiles:
        record = profiling.record
        profiling.record = lambda *given: recordings.setdefault(name, record(*given))
        try:
            fn(*args)
            started = time.perf_counter()
            profiles[name] = kg.profile(fn, args)
            seconds[name] = time.perf_counter() - started
        finally:
            profiling.record = record
    return profiles[name]


def case_of(name):
    return getattr(planted, f"bench_{name}")()


def longest(found):
    return max(found, key=lambda kernel: kernel.duration_us)


def judge_planted(name, fault, fix, gain):
    """Whether the estimate is within a factor of two."""
    code, first = name.partition("_")[2], next(iter(fault.findings), None)
    right = bool(first) and first.code == code and first.text.endswith(f"<- {code}")
    left = [finding.code for finding in fix.findings]
    found = f"{first.code} at line {first.line}, {first.speedup:g}×" if first else "nothing"
    figure = f"{found}; measured {gain:.2f}×; the fix has {left or 'nothing'}"
    target(f"{name} is first, on its line, and gone once fixed", figure, right and code not in left)
    return right and abs(math.log2(first.speedup / gain)) <= 1


def planted_faults(names=PLANTED):
    close = []
    for name in names:
        case = case_of(name)
        fault, fix = (longest(profiled(f"{name} {entry}", fn, case.args)) for entry, fn in case.entries.items())
        slow, fast = (kg.bench(fn, case.args, max_time_s=0.01).median_us for fn in case.entries.values())
        recordings[f"{name} gain"] = slow / fast
        close.append(judge_planted(name, fault, fix, slow / fast))
    target("three in four estimates are within 2×", f"{sum(close)} of {len(close)}", sum(close) >= 0.75 * len(close))
    times = sorted(seconds[f"{name} {entry}"] for name in names for entry in ("fault", "fix") if name != names[0])
    figure = f"{times[len(times) // 2]:.2f} s, and {times[-1]:.2f} s at worst"
    target("one kernel takes at most 2 s once warm", figure, times[-1] <= 2)


def swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up


def halves(*shape):
    return torch.randn(*shape, dtype=torch.bfloat16, device="cuda")


def no_false_alarms():
    copy, x = kg.Kernel(COPY, "copy"), torch.randn(1 << 26, device="cuda")
    calls = {
        "matmul": (torch.matmul, (halves(8192, 8192), halves(8192, 8192))),
        "copy": (lambda x, y: copy.launch(len(x) // 1024, 256, x, y), (x, torch.empty_like(x))),
        "swiglu": (kg.fuse(swiglu), (halves(8192, 4096), halves(8192, 4096))),
    }
    for name, (fn, args) in calls.items():
        kernel = longest(profiled(name, fn, args))
        figure = " ".join([kernel.summary, *(finding.code for finding in kernel.findings), *kernel.notes])
        target(f"no false alarm on the {name}", figure, kernel.at_roof and not kernel.findings)


def under_ncu():
    cases = [case_of(name) for name in BESIDE_NCU]
    for case in cases:
        case.entries["fault"](*case.args)
    flush = flusher_on(default_platform())
    for case in cases:
        flush(0)
        torch.cuda.synchronize()
        started = time.perf_counter()
        with torch.cuda.profiler.profile():
            case.entries["fault"](*case.args)
            torch.cuda.synchronize()
        print(f"seconds {time.perf_counter() - started:.2f}", flush=True)


def ncu_instructions(text):
    """For each kernel, its rows by offset."""
    kernels, columns = [], None
    for row in csv.reader(text.splitlines()):
        if row[:1] == ["Address"]:
            columns = row
            kernels.append([])
        elif columns and len(row) == len(columns):
            kernels[-1].append(dict(zip(columns, row, strict=True)))
    return [{int(row["Address"], 16) - int(rows[0]["Address"], 16): row for row in rows} for rows in kernels]


def judge_beside_ncu(name, kernel, rows):
    def theirs(line, column):
        cells = (rows[each.offset].get(column, "") for each in line.instructions)
        return sum(int(cell.replace(",", "")) for cell in cells if cell.replace(",", "").isdigit())

    ours, others = collections.Counter(), collections.Counter()
    for line in kernel.lines:
        ours.update({(line.line, field): getattr(line, field) or 0 for field in NCU_COLUMNS})
        others.update({(line.line, field): theirs(line, column) for field, column in NCU_COLUMNS.items()})
    figure = f"{len(+ours)} counts" if ours == others else f"{dict(+ours)} against {dict(+others)}"
    target(f"{name}: each line's transactions equal ncu's", figure, ours == others and bool(+ours))
    hottest = max(kernel.lines, key=lambda line: theirs(line, NCU_SAMPLES))
    share = theirs(hottest, NCU_SAMPLES) / max(sum(theirs(line, NCU_SAMPLES) for line in kernel.lines), 1)
    figure = f"line {kernel.lines[0].line} at {kernel.lines[0].time_share:.0%}; ncu, {hottest.line} at {share:.0%}"
    target(f"{name}: the hottest line is ncu's", figure, hottest is kernel.lines[0])


def against_ncu():
    if not shutil.which("ncu"):
        return target("transactions equal ncu's", "ncu is not on PATH", False)
    with tempfile.TemporaryDirectory() as folder:
        printed = subprocess.run(
            [*f"{NCU} -o {folder}/report".split(), sys.executable, __file__, "--under-ncu"],
            capture_output=True,
            text=True,
            check=True,
        ).stdout
        command = f"ncu -i {folder}/report.ncu-rep --page source --csv --print-source sass".split()
        recordings["ncu"] = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    times = [line.split()[1] for line in printed.splitlines() if line.startswith("seconds")]
    print(f"      ncu --set full took {', '.join(times)} s for each kernel, without its process's start")
    for name, rows in zip(BESIDE_NCU, ncu_instructions(recordings["ncu"]), strict=True):
        case = case_of(name)
        judge_beside_ncu(name, longest(profiled(f"{name} fault", case.entries["fault"], case.args)), rows)


def liger_calls():
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    x, weight, dy = halves(32768, 768).requires_grad_(), halves(768).requires_grad_(), halves(32768, 768)
    logits, labels = halves(1024, 128256).requires_grad_(), torch.randint(128256, (1024,), device="cuda")
    return {
        "RMSNorm": (
            lambda dy: torch.autograd.grad(LigerRMSNormFunction.apply(x, weight, 1e-6), (x, weight), dy),
            (dy,),
        ),
        "cross-entropy": (lambda: LigerCrossEntropyFunction.apply(logits, labels, None), ()),
        "SwiGLU": (LigerSiLUMulFunction.apply, (halves(4096, 11008), halves(4096, 11008))),
    }


def liger():
    try:
        calls = liger_calls()
    except ImportError:
        return print("      Liger's kernels need: pip install liger-kernel")
    for name, (fn, args) in calls.items():
        print(f"\nLiger's {name}\n{profiled(f'liger {name}', fn, args)}\nThat took {seconds[f'liger {name}']:.1f} s.")


def scope_cost():
    fused, args = kg.fuse(swiglu, scopes=True), (halves(8192, 4096), halves(8192, 4096))
    plain_us = kg.bench(fused, args).median_us
    for stride in (1, 7):
        with kg.trace(block_stride=stride) as t:
            for _ in range(2):
                flusher_on(default_platform())(0)
                fused(*args)
        traced_us = min(row.min_us for name, row in t.summary().items() if row.kind == "kernel" and "swiglu" in name)
        print(f"      SwiGLU with scopes, block_stride={stride}: {plain_us:.1f} to {traced_us:.1f} µs")


def save(path):
    Path(path).write_bytes(gzip.compress(msgspec.json.encode(recordings)))


PARTS = (planted_faults, no_false_alarms, against_ncu, liger, scope_cost)

if __name__ == "__main__" and sys.argv[1:] == ["--under-ncu"]:
    under_ncu()
elif __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[part.__name__ for part in PARTS])
    parser.add_argument("--save", metavar="FILE.json.gz", help="keep the raw recordings, which the tests' samples are")
    options = parser.parse_args()
    print(default_platform().description)
    for part in PARTS:
        if part.__name__ in options.parts:
            part()
    if options.save:
        save(options.save)
