"""One of two gloo ranks. Each has a store of its own, and on each another config is the fastest."""

import json
import sys

import numpy as np
import torch.distributed as dist

import kgauge as kg
from kgauge.tuner.executors import distributed
from kgauge.tuner.race.evaluator import Evaluator

from virtual_clock import pause

rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2)


def double(x, n):
    pause(0 if n == rank + 1 else 4)
    return x * 2


def decorated(name, **options):
    return kg.autotune({"n": range(12)}, name=name, version=1, **options)(double)


def screen(self, config, *rest, real=Evaluator.screen):
    screened.append(config["n"])
    if len(screened) == 2:  # a rank that the machine held up would lose its whole share to the other
        dist.barrier()
    return real(self, config, *rest)


x, found, screened = np.ones(4), {}, []
dist.barrier()
Evaluator.screen = screen
result = kg.tune(double, {"n": range(12)}, (x,), executor="distributed")
found["tune"] = [result.best, len(result.trials)]
found["screened"] = list(screened)
found["autotune"] = decorated("fresh", executor="distributed").config_for(x)
found["stored by each"] = decorated("fresh", on_miss="error").config_for(x)

for name in ("one has it", "one has it, serving"):
    if rank == 1:
        decorated(name)(x)
    dist.barrier()
    function = decorated(name, executor="distributed", on_miss="default" if "serving" in name else "tune")
    found[name] = [function.config_for(x), function.last_result is None]

decorated("each has its own")(x)
found["each has its own"] = decorated("each has its own", executor="distributed").config_for(x)

distributed.ARRIVAL_S, alone = 0.2, decorated("late", executor="distributed")
if rank == 1:
    dist.barrier()
found["late"] = alone.config_for(x)
if rank == 0:
    dist.barrier()
dist.barrier()
dist.destroy_process_group()
print(json.dumps(found))
