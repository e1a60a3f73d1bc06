"""One of two gloo ranks that time collectives together. Their clocks, speeds and faults differ."""

import datetime
import itertools
import json
import os
import sys

import torch
import torch.distributed as dist

import kgauge as kg

from virtual_clock import pause

rank, patience = int(sys.argv[1]), datetime.timedelta(seconds=100)
dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2, timeout=patience)
group, x, calls, found = dist.group.WORLD, torch.arange(8.0) + rank, [], {}
pause(0)


def summed(x, ms=1.0, error=0):
    calls.append(1)
    dist.all_reduce(total := x.clone())
    pause(ms * (1 + 4 * rank))
    return total + error * rank


def gathered(x):
    dist.all_gather(parts := [torch.empty_like(x) for _ in range(2)], x)
    pause(0.1)
    return sum(parts)


for name, options in {"plain": {}, "rotate": {"cache": "rotate"}, "sustained": {"sustain_s": 0.02}}.items():
    m = kg.bench(summed, (x,), group=group, **options)
    found[name] = [round(m.median_us, -2), len(m.samples_us), len(calls)]

kept = summed(x)
entries = {"sum": summed, "gather": gathered, "off on one rank": lambda x: summed(x, error=1)}
entries["remembers on one rank"] = lambda x: [summed(x), kept][rank]
c = kg.compare(entries, (x,), check=kg.close(), group=group)
found["verdicts"] = [entry.verdict for entry in c.values()]
found["difference"] = c["off on one rank"].difference
found["doubts"] = [code for code, _ in c["remembers on one rank"].measurement.warnings]

entries = {"a": lambda x: dist.broadcast(x, 0), "b": lambda x: dist.broadcast(x, 0), "c": lambda x: dist.barrier()}
c = kg.compare(entries, (x,), check=kg.close(), group=group, max_time_s=0)
found["only one rank writes"] = [entry.verdict == "wrong" for entry in c.values()]

for at in (0, 5):
    count = itertools.count()
    try:
        kg.bench(lambda: (summed(x), 1 / (rank == 0 or next(count) != at)), group=group)  # noqa: B023
    except (ZeroDivisionError, kg.MeasureError) as error:
        found[f"raises in call {at}"] = "division by zero" in str(error)
dist.barrier()
print(json.dumps(found), flush=True)
os._exit(0)  # gloo's threads can abort an interpreter that is shutting down
