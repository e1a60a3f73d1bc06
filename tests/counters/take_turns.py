"""Runs each tool after each other one, and after each one's failure. test_on_gpu.py reads what this prints."""

import contextlib
import itertools
import json
import time
import traceback

import torch

import kgauge as kg
from kgauge.counters.metrics.overview import DRAM_READ, DURATION

x, tally = torch.ones(1 << 26, device="cuda"), torch.zeros(1, device="cuda")
x.sin_().cos_()
tally.add_(0)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    tally.add_(1).add_(1)


def thousand_launches():
    tally.zero_()
    with kg.trace(metrics="live") as t:
        for _ in range(1000):
            tally.add_(1)
    return {"ranges": len(t.counters()), "runs": tally.item()}


def graphs():
    def mixed():
        with kg.zone("first"):
            x.sin_()
        graph.replay()
        with kg.zone("last"):
            x.cos_()

    found = {}
    tally.zero_()
    for ranges in ("kernel", "zone"):
        with kg.trace(metrics="live", ranges=ranges) as t:
            mixed()
        found[ranges] = [each.kind for each in t.counters()]
        found[f"traced in {ranges} mode"] = sum(row.count for name, row in t.summary().items() if "elementwise" in name)
    return found | {"runs": tally.item(), "count": [each.kind for each in kg.count(mixed, metrics=[DRAM_READ])]}


def zones():
    """The zones read x once, twice and three times in turn. In the last one, two spins of about 1 ms share the GPU."""
    streams = [torch.cuda.Stream() for _ in range(2)]
    torch.cuda._sleep(1)
    with kg.trace(metrics="live", ranges="zone") as t:
        for n in range(70):
            with kg.zone("piece"):
                for _ in range(n % 3 + 1):
                    x.sin_()
        with kg.zone("both"):
            for stream in streams:
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(2_000_000)
    *pieces, both = t.counters()
    spins_us = sum(row.total_us for name, row in t.summary().items() if "spin_kernel" in name)
    reads = [round(each.values[DRAM_READ] / x.nbytes) for each in pieces]
    return {"reads": reads, "overlap": both.values[DURATION] / 1e3 < 0.85 * spins_us}


def by_bench(work):
    return 10 < kg.bench(work).median_us < 2000


def by_trace(work):
    with kg.trace() as t:
        work()
    return [10 < row.total_us < 2000 for name, row in t.summary().items() if "elementwise" in name] == [True]


def by_live_trace(work):
    with kg.trace(metrics="live", ranges="zone") as t, kg.zone("work"):
        work()
    return [each.values[DRAM_READ] > x.nbytes / 2 for each in t.counters()] == [True]


def by_count(work):
    return [abs(each.values[DRAM_READ] / x.nbytes - 1) < 0.02 for each in kg.count(work, metrics=[DRAM_READ])] == [True]


def by_profile(work):
    return [each.samples > 1000 and any(line.sectors for line in each.lines) for each in kg.profile(work)] == [True]


def by_torch_profiler(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return [10 < event.device_time < 2000 for event in profile.events() if "elementwise" in event.name] == [True]


def fail_in(tool):
    # bench and count call several times, and should fail when they are well under way.
    calls, last = itertools.count(1), {by_bench: 8, by_count: 3, by_profile: 10}.get(tool, 1)

    def work():
        x.sin_()
        if next(calls) >= last:
            raise ZeroDivisionError

    with contextlib.suppress(ZeroDivisionError):
        tool(work)
        return False
    return True


def turns():
    tools = (by_bench, by_trace, by_live_trace, by_count, by_torch_profiler)
    # Each of the 25 ordered pairs occurs once in this walk.
    walk = [tools[int(digit)] for digit in "00102112031322330414243440"]
    assert len(set(itertools.pairwise(walk))) == len(tools) ** 2
    faults = [f"{tool.__name__} in turn {turn}" for turn, tool in enumerate(walk) if not tool(x.sin_)]
    for failed in tools:
        faults += [] if fail_in(failed) else [f"{failed.__name__} hid an error"]
        faults += [f"{tool.__name__} after a failure in {failed.__name__}" for tool in tools if not tool(x.sin_)]
    return faults


def profile_turns():
    """Last, since a profile takes CUPTI's subscription back from torch.profiler."""
    others = (by_bench, by_trace, by_live_trace, by_count, by_torch_profiler)
    faults = [] if fail_in(by_profile) else ["by_profile hid an error"]
    walk = [*itertools.chain.from_iterable((by_profile, other) for other in others), by_profile]
    return faults + [f"{tool.__name__} in turn {turn}" for turn, tool in enumerate(walk) if not tool(x.sin_)]


if __name__ == "__main__":
    parts = {"launches": thousand_launches, "graphs": graphs, "zones": zones, "turns": turns}
    parts |= {"launches after torch.profiler": thousand_launches, "graphs after torch.profiler": graphs}
    parts |= {"profile": profile_turns}
    for name, part in parts.items():
        started = time.perf_counter()
        try:
            found = part()
        except Exception:
            found = traceback.format_exc()
        print(json.dumps({name: found, "seconds": time.perf_counter() - started}), flush=True)
