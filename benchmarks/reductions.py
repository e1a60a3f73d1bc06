"""Fused reductions beside eager, Inductor, Liger and a copy of as many bytes.

python benchmarks/reductions.py [chains rows backward sizes other_models held_out host]
"""

import math
import os
import statistics
import subprocess
import sys
import tempfile

import torch
import torch.nn.functional as F
from chains import HELD_OUT, OTHER_MODELS, SERVING, layer_norm, logits_and_labels, qk_norm_rope, random, rms_norm
from judges import profiled_us
from liger_kernel.transformers import functional as liger
from peers import inductor, timed, with_backward
from pointwise_suite import as_tuple
from real_code import wall_us
from targets import target

import kgauge as kg

ROWS = [(16, 4096), (512, 4096), (32_768, 768), (16_384, 4096), (8192, 7168), (2048, 32_768)]
LOSS = "cross-entropy and back, 2048 × 128256"
FIRST_CALL = """
import time, torch, kgauge as kg
import torch.nn.functional as F
x = torch.randn(8192, 4096, device="cuda", dtype=torch.bfloat16)
weight = x[0].clone()
f = kg.fuse(lambda x, weight: F.layer_norm(x, (4096,), weight, weight))
torch.cuda.synchronize()
start = time.perf_counter()
f(x, weight)
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def plain_rms_norm(x, weight):
    return (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)


def softmax(x):
    return x.softmax(-1)


def mean_loss(logits, labels):
    return F.cross_entropy(logits.float(), labels)


def ligers_rms_norm(x, weight):
    return liger.liger_rms_norm(x, weight, 1e-6, in_place=False)


LIGER = {
    rms_norm: ligers_rms_norm,
    plain_rms_norm: ligers_rms_norm,
    softmax: liger.liger_softmax,
    layer_norm: lambda x, weight, bias: liger.liger_layer_norm(x, weight, bias, 1e-5),
}


def with_gradient(rows, columns, parameters):
    return random(rows, columns), *(random(columns) for _ in range(parameters)), (random(rows, columns),)


# Each case is a function, what makes its arguments, and how many of those get gradients.
PARTS = {
    "chains": {
        f"{name}, {n} tokens": (function, lambda make=make, n=n: make(n), 0)
        for n in (32, 8192)
        for name, (function, make) in SERVING.items()
    },
    "rows": {
        f"{name}, {m} × {n}": (function, lambda m=m, n=n, count=count: (random(m, n), random(n))[:count], 0)
        for name, function, count in (("RMSNorm", plain_rms_norm, 2), ("softmax", softmax, 1))
        for m, n in ROWS
    },
    "backward": {
        **{
            f"{name} and back, {m} × {n}": (function, lambda m=m, n=n, k=k: with_gradient(m, n, k), 1 + k)
            for name, function, k in (("RMSNorm", rms_norm, 1), ("LayerNorm", layer_norm, 2))
            for m, n in ROWS[2:5]
        },
        LOSS: (mean_loss, lambda: (*logits_and_labels(2048), (torch.ones((), device="cuda"),)), 1),
    },
    "sizes": {
        "softmax, 8388608 × 8": (softmax, lambda: (random(1 << 23, 8),), 0),
        "softmax, 2048 × 50257": (softmax, lambda: (random(2048, 50_257),), 0),
        "softmax, 512 × 262144": (softmax, lambda: (random(512, 262_144),), 0),
        "sum over rows, 16384 × 8192": (lambda x: x.sum(0), lambda: (random(16_384, 8192),), 0),
        "sum of all, 16384 × 8192": (lambda x: x.sum(), lambda: (random(16_384, 8192),), 0),
    },
    **{
        part: {name: (function, lambda make=make: make(8192), 0) for name, (function, make) in chains.items()}
        for part, chains in (("other_models", OTHER_MODELS), ("held_out", HELD_OUT))
    },
}
CASES = {name: case for part in PARTS.values() for name, case in part.items()}
COLUMNS = ("eager", "Inductor", "Inductor, PDL", "Liger", "kgauge", "copy")


def peak_bytes(entry, args):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    entry(*args)
    return torch.cuda.max_memory_allocated() - before


def prepare(case):
    function, make, varying = CASES[case]
    entries = {"eager": function, **inductor(function), "kgauge": kg.fuse(function)}
    args = make()
    if function in LIGER and args[0].shape[-1] <= 32_768 and len(args[0]) <= 65_536:
        entries["Liger"] = LIGER[function]
    if varying:
        entries = {name: with_backward(entry, varying) for name, entry in entries.items()}
    found = {name: as_tuple(entry(*args)) for name, entry in entries.items()}
    for ours, wanted in zip(found["kgauge"], found["eager"], strict=True):
        error = (ours.float() - wanted.float()).norm() / wanted.float().norm()
        assert error < 0.02, (case, error)
    moved = sum(x.nbytes for x in (*args, *found["eager"]) if isinstance(x, torch.Tensor))
    moved -= args[0].nbytes // 6 if function is qk_norm_rope else 0  # it does not read the values
    sets = min(100, max(3, (200 << 20) // moved))
    if varying:
        ours, theirs = (peak_bytes(entries[name], args) for name in ("kgauge", "Inductor"))
        target(f"{case}: peak MiB ≤ Inductor's", f"{ours / 2**20:.1f} against {theirs / 2**20:.1f}", ours <= theirs)
        return entries, lambda: [make() for _ in range(sets)]
    entries = {name: lambda *args, entry=entry: entry(*args[:-1]) for name, entry in entries.items()}
    return entries | {"copy": lambda *args: args[-1].neg()}, lambda: [
        (*make(), random(moved // 4)) for _ in range(sets)
    ]


def ligers_loss_us():
    """It waits for the GPU, so no graph can hold it. Only its kernels count, and it may overwrite the logits."""
    step, (logits, labels) = with_backward(liger.liger_cross_entropy, 1), logits_and_labels(2048)
    one = torch.ones((), dtype=logits.dtype, device="cuda")
    return profiled_us(lambda: step(logits, labels, (one,)))


def gain(row, *peers):
    """Over the best of Inductor's two forms, and of these."""
    return (
        min(row.get(name, math.inf) for name in ("Inductor", "Inductor, PDL", *peers)) / row["kgauge"]
        if row
        else math.nan
    )


def judge(part, rows):
    if part == "chains":
        gains = [gain(row) for row in rows.values()]
        target(
            "geometric mean ≥ 1.3× Inductor",
            f"{statistics.geometric_mean(gains):.2f}×",
            statistics.geometric_mean(gains) >= 1.3,
        )
        target("no chain under 0.97× Inductor", f"{min(gains):.2f}×", all(x >= 0.97 for x in gains))
    for case, row in rows.items():
        over = row["kgauge"] / row["copy"] if row and "copy" in row else math.nan
        if part == "chains" and "8192" in case:
            target(f"{case} within 10% of the copy", f"{over:.3f}×", over <= 1.1)
        if part == "rows":
            target(
                f"{case} ≥ 0.97× each peer", f"{gain(row, 'Liger', 'eager'):.2f}×", gain(row, "Liger", "eager") >= 0.97
            )
        if part == "rows" and not case.endswith(" 16 × 4096"):
            target(f"{case} within 5% of the copy", f"{over:.3f}×", over <= 1.05)
        if part == "backward":
            target(f"{case} ≥ Inductor and Liger", f"{gain(row, 'Liger'):.2f}×", gain(row, "Liger") >= 1)


def host():
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"KGAUGE_CACHE_DIR": folder}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        first = float(subprocess.check_output([sys.executable, "-c", FIRST_CALL], env=environment))
    target("a first call ≤ 0.6 s", f"{first:.2f} s", first <= 0.6)
    x, weight, fused = random(8, 1024), random(1024), kg.fuse(rms_norm)
    fused(x, weight)
    times = wall_us({"add": lambda call: x + x, "norm": lambda call: fused(x, weight)}, 300, 15, wait=False)
    figure = f"{times['norm']:.1f} µs against {times['add']:.1f}"
    target("a warm call's host cost ≤ 1.5× eager add", figure, times["norm"] <= 1.5 * times["add"])


def main(parts):
    cases = [case for part in parts for case in PARTS.get(part, ())]
    rows = timed(prepare, cases, workers=15) if cases else {}
    if LOSS in rows:
        rows[LOSS]["Liger"] = ligers_loss_us()
    print(f"{torch.cuda.get_device_name()}; µs per call\n")
    print(f"| case | {' | '.join(COLUMNS)} |\n|---{'|---:' * len(COLUMNS)}|")
    for case, row in rows.items():
        print(f"| {case} | {' | '.join(f'{row[name]:.2f}' if name in row else '' for name in COLUMNS)} |")
    print()
    for part in parts:
        host() if part == "host" else judge(part, {case: rows.get(case) for case in PARTS[part]})


if __name__ == "__main__":
    main(sys.argv[1:] or [*PARTS, "host"])
