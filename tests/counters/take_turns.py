"""Runs each tool after each other one, and after each one's failure. test_on_gpu.py reads what this prints."""

import contextlib
import itertools
import json

import torch

import kgauge as kg
from kgauge.counters.overview import DRAM_READ

x, tally = torch.ones(1 << 25, device="cuda"), torch.zeros(1, device="cuda")


def live_ranges(t):
    return t.counters()


def thousand_launches():
    tally.zero_().add_(0)
    with kg.trace(metrics="live") as t:
        for _ in range(1000):
            tally.add_(1)
    return {"ranges": len(live_ranges(t)), "runs": tally.item()}


def graphs():
    graph, found = torch.cuda.CUDAGraph(), {}
    with torch.cuda.graph(graph):
        x.sin_().cos_()

    def mixed():
        with kg.zone("first"):
            x.sin_()
        graph.replay()
        with kg.zone("last"):
            x.cos_()

    for ranges in ("kernel", "zone"):
        with kg.trace(metrics="live", ranges=ranges) as t:
            mixed()
        found[ranges] = [each.kind for each in live_ranges(t)]
    return found | {"count": [each.kind for each in kg.count(mixed, metrics=[DRAM_READ])]}


def by_bench(work):
    return 10 < kg.bench(work).median_us < 2000


def by_trace(work):
    with kg.trace() as t:
        work()
    return [10 < row.total_us < 2000 for name, row in t.summary().items() if "elementwise" in name] == [True]


def by_live_trace(work):
    with kg.trace(metrics="live") as t:
        work()
    return [each.values[DRAM_READ] > x.nbytes / 2 for each in live_ranges(t)] == [True]


def by_count(work):
    return [abs(each.values[DRAM_READ] / x.nbytes - 1) < 0.02 for each in kg.count(work, metrics=[DRAM_READ])] == [True]


def by_torch_profiler(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return [10 < event.device_time < 2000 for event in profile.events() if "elementwise" in event.name] == [True]


def fail_in(tool):
    # bench and count call several times, and should fail when they are well under way.
    calls, last = itertools.count(1), {by_bench: 8, by_count: 3}.get(tool, 1)

    def work():
        x.sin_()
        if next(calls) >= last:
            raise ZeroDivisionError

    with contextlib.suppress(ZeroDivisionError):
        tool(work)
        return False
    return True


def main():
    x.sin_().cos_()
    found = {"before torch.profiler": thousand_launches(), "graphs": graphs(), "turns": 0, "faults": []}
    print(found, flush=True)
    tools = (by_bench, by_trace, by_live_trace, by_count, by_torch_profiler)
    for first, second, fails in itertools.product(tools, tools, (False, True)):
        found["turns"] += 1
        if not ((fail_in(first) if fails else first(x.sin_)) and second(x.sin_)):
            found["faults"].append([first.__name__, fails, second.__name__])
    print(json.dumps(found | {"after torch.profiler": thousand_launches()}))


if __name__ == "__main__":
    main()
