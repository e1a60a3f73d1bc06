"""kg.autotune beside triton.autotune, on a 48-config matmul at five shapes; and what a stored hit costs.

Each tuner starts with an empty compile cache and an empty store. `--no-peer` leaves triton.autotune out, and
`--compiled` the comparison from a cold cache. Arguments such as 512x512x512 pick shapes.
"""

import functools
import os
import statistics
import sys
import tempfile
import time
import timeit
from pathlib import Path

import torch
from judges import cold_events_us
from targets import target

import kgauge as kg

TIMERS = ("cuda_event", "globaltimer")


def seconds(work):
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def hit_cost(device):
    def launcher(a, b, c, m, n, k, *, block, warps):
        pass

    args = (*(torch.ones(64, 64, device=device) for _ in range(3)), 64, 64, 64)
    tuned = kg.autotune({"block": [1], "warps": [4]}, key=["m", "n", "k"], check=False)(launcher)
    tuned(*args)
    calls = lambda: tuned(*args), lambda: launcher(*args, block=1, warps=4)
    with_us, without_us = (min(timeit.repeat(call, number=5000, repeat=15)) / 5000 * 1e6 for call in calls)
    added_us = with_us - without_us
    target("a stored hit adds at most 3 µs (3 tensors, 3 ints)", f"{added_us:.2f} µs", added_us <= 3)


def long_measurement(kernel, configs, grid, args):
    """Each config's median with a cold cache. Those near the best take turns five times."""

    def median_us(config, repeats):
        return cold_events_us(lambda: kernel[grid](*args, **config.all_kwargs()), repeats)

    found = {config: median_us(config, 9) for config in configs}
    near = [config for config in configs if found[config] < 1.3 * min(found.values())]
    rounds = [[median_us(config, 25) for config in near] for _ in range(5)]
    return found | {config: statistics.median(us) for config, *us in zip(near, *rounds, strict=True)}


def matmul(scratch, with_peer):
    import triton

    sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
    from tune_triton_matmul import CONFIGS, SHAPES, grid, matmul_kernel, matrices

    def arguments(m, n, k):
        return (*matrices(m, n, k), torch.empty(m, n, device="cuda", dtype=torch.bfloat16), m, n, k)

    def cold(name, decorator):
        os.environ["TRITON_CACHE_DIR"] = f"{scratch}/{name}"
        tuned = decorator(CONFIGS, key=["M", "N", "K"])(triton.jit(matmul_kernel.fn.fn))
        return tuned, seconds(functools.partial(tuned[grid], *arguments(*SHAPES[0])))

    triton.runtime.driver.active.get_current_target()  # Triton builds its driver module once; neither tuner pays
    ours, ours_cold_s = cold("kgauge", kg.autotune)
    if with_peer and "--compiled" in sys.argv:
        peer = triton.autotune(CONFIGS, key=["M", "N", "K"])(ours.fn)
    elif with_peer:
        peer, peer_cold_s = cold("triton", triton.autotune)
        figure = f"{ours_cold_s:.1f} s against {peer_cold_s:.1f} s, {peer_cold_s / ours_cold_s:.1f}×"
        target(f"3× from a cold cache, {len(os.sched_getaffinity(0))} cores", figure, peer_cold_s >= 3 * ours_cold_s)
        peer.cache.clear()
    else:
        print(f"cold: {ours_cold_s:.1f} s")
    for shape in [shape for shape in SHAPES if "x".join(map(str, shape)) in sys.argv] or reversed(SHAPES):
        args, picks, times_s = arguments(*shape), [], []
        for repeat in range(3):
            for timer in TIMERS:
                store = f"{scratch}/{timer}{repeat}"
                tuned = kg.autotune(CONFIGS, key=["M", "N", "K"], timer=timer, store=store)(ours.fn)
                times_s.append(seconds(functools.partial(tuned[grid], *args)))
                if tuned.last_result.warnings or any(trial.status != "ok" for trial in tuned.last_result.trials):
                    print(tuned.last_result)
                picks.append(tuned.best_config)
        truth_us = long_measurement(ours.fn, CONFIGS, grid, args)
        best_us, label = min(truth_us.values()), "×".join(map(str, shape))
        ours_s = statistics.median(times_s)
        spread = f"{ours_s * 1e3:.0f} ms (median of {len(times_s)}, slowest {max(times_s) * 1e3:.0f})"
        if with_peer:
            peer_s = seconds(functools.partial(peer[grid], *args))
            figure = f"{spread} against {peer_s:.1f} s, {peer_s / ours_s:.0f}×"
            target(f"{label}: 20× once compiled", figure, peer_s >= 20 * ours_s)
            print(f"      triton.autotune's pick is {truth_us[peer.best_config] / best_us - 1:.1%} over the best")
        else:
            print(f"{label}: {spread}")
        for at, timer in enumerate(TIMERS):
            over_us = max(truth_us[pick] for pick in picks[at :: len(TIMERS)]) - best_us
            figure = f"worst of 3 is {over_us / best_us:.1%} ({over_us:.2f} µs) over {best_us:.2f} µs"
            target(f"{label}: pick within 3% or 0.2 µs, {timer}", figure, over_us <= max(0.03 * best_us, 0.2))


def main():
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["KGAUGE_CACHE_DIR"] = scratch
        if torch.cuda.is_available():
            print(torch.cuda.get_device_name())
            matmul(scratch, "--no-peer" not in sys.argv)
        else:
            print("NOT RUN  the matmul targets need a GPU")
        hit_cost("cuda" if torch.cuda.is_available() else "cpu")


if __name__ == "__main__":
    main()
