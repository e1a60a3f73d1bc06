"""kgauge's timers against CUPTI's records and the host's clock, and beside their peers, with their targets.

Run it on a GPU, with torch and Triton; CuPy and JAX are used if installed. Names of sections as arguments pick those.
"""

import functools
import math
import os
import statistics
import sys
import time

import numpy as np
import torch
from judges import host_clock_us
from targets import target

import kgauge as kg
from kgauge.cupti import activity
from kgauge.measure.sampler.harness import flusher_on
from kgauge.measure.timers.kernels import PREFIX, kernels_on
from kgauge.measure.work import settle
from kgauge.runtime.arrays.libraries import current_stream
from kgauge.runtime.selection import default_platform

TIMERS = ("cuda_event", "globaltimer")


def spin(us):
    kernels_on(default_platform()).spin(current_stream(0), round(1000 * us))


def matmul(m, n, k, dtype=torch.bfloat16, transposed=False):
    a, b = (torch.randn(shape, device="cuda", dtype=dtype) for shape in ((m, k), (n, k) if transposed else (k, n)))
    return functools.partial(torch.mm, a, b.T if transposed else b)


@functools.cache
def workloads():
    small, large = torch.randn(1 << 20, device="cuda"), torch.randn(1 << 26, device="cuda")
    return {
        **{f"spin {us} µs": functools.partial(spin, us) for us in (0.5, 2, 10, 1000)},
        "sin 4 MB": small.sin,
        "sin 256 MB": large.sin,
        "fused 4 MB, PDL": functools.partial(kg.fuse(lambda x: x * x + 1, pdl=True), small),
        "softmax 512×1024": functools.partial(torch.randn(512, 1024, device="cuda").softmax, -1),
        "matmul 256³": matmul(256, 256, 256),
        "matmul 2048³": matmul(2048, 2048, 2048),
        "matmul 4096³": matmul(4096, 4096, 4096),
    }


def recorded_us(fn, cold, repeats=30):
    """The median over calls of the time in CUPTI's records, with none of the sampler's gates and brackets."""
    platform = default_platform()
    flush = flusher_on(platform)
    settle(fn())
    platform.synchronize()
    with activity.record("the benchmark", transfers=True) as recording:
        for _ in range(repeats):
            if cold:
                flush(0)
                platform.synchronize()
            settle(fn())
            platform.synchronize()
    work = recording.activity.where(np.array([not name.startswith(PREFIX) for name in recording.activity.names]))
    return float(np.median((work["end_ns"] - work["start_ns"]).reshape(repeats, -1).sum(axis=1))) / 1e3


def accuracy():
    from torch._inductor.runtime.benchmarking import benchmarker
    from triton.testing import do_bench, do_bench_cudagraph

    peers = {
        "cold": {"do_bench": functools.partial(do_bench, return_mode="median"), "Inductor": benchmarker.benchmark_gpu},
        "warm": {"cudagraph": functools.partial(do_bench_cudagraph, rep=5, return_mode="median")},
    }
    errors = []
    for cache, others in peers.items():
        print(f"{cache + ', µs':18}", *(f"{name:>12}" for name in ("CUPTI", *TIMERS, *others)))
        rows = {}
        for name, fn in workloads().items():
            truth, ours = (
                recorded_us(fn, cache == "cold"),
                [kg.bench(fn, timer=t, cache=cache).median_us for t in TIMERS],
            )
            errors += [(abs(us - truth) / max(0.3, 0.03 * truth), us - truth, name, cache) for us in ours]
            rows[name] = [truth, *ours]
        for name, fn in workloads().items():  # afterwards, since their long runs heat the card
            print(f"{name:18}", *(f"{us:12.2f}" for us in (*rows[name], *(1e3 * peer(fn) for peer in others.values()))))
        time.sleep(0.5)
    worst, error_us, name, cache = max(errors)
    within = sum(error[0] <= 1 for error in errors)
    figure = f"{within} of {len(errors)} are; the worst is {error_us:+.2f} µs on {name}, {cache}"
    target("both timers within 0.3 µs or 3% of CUPTI", figure, worst <= 1)


def host_clock():
    """A judge that shares no clock with the timers. Calls with dependent launch would overlap, and are left out."""
    chosen = {name: fn for name, fn in workloads().items() if "PDL" not in name}
    ours = {name: [kg.bench(fn, timer=t, cache="warm").median_us for t in TIMERS] for name, fn in chosen.items()}
    print(f"{'warm, µs':18}", *(f"{name:>12}" for name in ("host clock", *TIMERS)))
    errors = []
    for name, truth in host_clock_us(chosen).items():
        print(f"{name:18}", *(f"{us:12.2f}" for us in (truth, *ours[name])))
        errors += [(abs(us - truth) / max(1, 0.03 * truth), us - truth, name) for us in ours[name]]
    worst, error_us, name = max(errors)
    figure = f"the worst is {error_us:+.2f} µs on {name}"
    target("both timers within 1 µs or 3% of the host's clock, which counts a graph's gaps too", figure, worst <= 1)


def wall_ms(call, repeats):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - started))
    return statistics.median(times)


def speed():
    from triton.testing import do_bench

    short = [workloads()[name] for name in ("spin 2 µs", "sin 4 MB", "softmax 512×1024", "matmul 2048³")]
    short.append(functools.partial(spin, 98))
    kg.bench(short[0])
    ours = [wall_ms(functools.partial(kg.bench, fn), 9) for fn in short]
    theirs = wall_ms(functools.partial(do_bench, short[1]), 3)
    figure = f"{min(ours):.1f} to {max(ours):.1f} ms (do_bench: {theirs:.0f} ms)"
    target("a default bench of a kernel under 100 µs takes at most 15 ms", figure, max(ours) <= 15)


def agreement():
    from scipy.stats import t

    variants = {
        "bf16 1024³": matmul(1024, 1024, 1024),
        "bf16 2048³": matmul(2048, 2048, 2048),
        "f16 2048³, B.T": matmul(2048, 2048, 2048, torch.float16, transposed=True),
        "f32 1024³": matmul(1024, 1024, 1024, torch.float32),
        "bf16 16×4096×4096": matmul(16, 4096, 4096),
    }
    repeats, reach = 6, 0.0
    print(f"{'':20}{'mode':6}{'events µs':>11}{'stamps µs':>11}   90% interval of stamps / events")
    for name, fn in variants.items():
        for mode in ("loop", "graph"):
            us = np.array(
                [[kg.bench(fn, timer=timer, mode=mode).median_us for timer in TIMERS] for _ in range(repeats)]
            )
            logs = np.log(us[:, 1] / us[:, 0])
            half = t.ppf(0.95, repeats - 1) * logs.std(ddof=1) / math.sqrt(repeats)
            low, high = math.exp(logs.mean() - half), math.exp(logs.mean() + half)
            reach = max(reach, 1 - low, high - 1)
            print(f"{name:20}{mode:6}{us[:, 0].mean():11.2f}{us[:, 1].mean():11.2f}   {low:.3f} to {high:.3f}")
    target("the two timers' ratio lies inside ±5%", f"inside ±{reach:.1%}", reach <= 0.05)


def run_timing():
    x = torch.randn(1024, device="cuda")

    def plain():
        x.sin()
        torch.cuda.synchronize()

    with kg.Worker() as worker:
        calls = plain, functools.partial(worker.run, torch.sin, x)
        plain_us, run_us = np.median([[1e3 * wall_ms(call, 200) for call in calls] for _ in range(5)], axis=0)
        prepared = worker.prepare(torch.sin, x)
        timings = [t for _ in range(1000) for t in (worker.run(torch.sin, x), worker.run_prepared(prepared))]
    target("Worker.run adds at most 25 µs", f"{run_us - plain_us:.1f} µs on {plain_us:.1f}", run_us - plain_us <= 25)
    ordered = sum(0 < t.device_wall_ns <= t.host_wall_ns for t in timings)
    target("device ≤ host in every round", f"{ordered} of {len(timings)}", ordered == len(timings))


def libraries():
    values = np.random.default_rng(0).standard_normal((2048, 2048)).astype(np.float16)
    cases = {"torch": (torch.mm, torch.from_numpy(values).cuda())}
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        import cupy
        import jax

        cases["CuPy"] = cupy.matmul, cupy.asarray(values)
        cases["JAX"] = jax.jit(jax.numpy.matmul), jax.numpy.asarray(values)
    except ImportError as error:
        print(f"Left out: {error}")
    for name, (fn, a) in cases.items():
        m = kg.bench(fn, (a, a))
        truth = recorded_us(functools.partial(fn, a, a), True)
        figure = f"{m.median_us:.2f} µs by {m.timer}, against {truth:.2f}"
        target(
            f"a 2048³ matmul in {name} is within 5% of its CUPTI record", figure, abs(m.median_us / truth - 1) <= 0.05
        )


SECTIONS = (run_timing, speed, agreement, accuracy, host_clock, libraries)

if __name__ == "__main__":
    if kg.current_platform() != "cuda":
        sys.exit("This benchmark needs a GPU.")
    print(default_platform().description)
    for section in SECTIONS:
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            section()
