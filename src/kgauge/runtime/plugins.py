"""The one table of dotted names through which lower layers reach code above them, on first use."""

import functools
import importlib
from typing import Any

_TABLE = {
    # Array libraries, by the top-level module of an array's type.
    "library.torch": "kgauge.runtime.arrays.torch:LIBRARY",
    "library.cupy": "kgauge.runtime.arrays.cupy:LIBRARY",
    "library.numpy": "kgauge.runtime.arrays.numpy:LIBRARY",
    # How each library spells pointwise functions.
    "frontend.torch": "kgauge.fusion.launch.torch:FRONTEND",
    "frontend.cupy": "kgauge.fusion.launch.cupy:FRONTEND",
    "frontend.numpy": "kgauge.fusion.launch.numpy:FRONTEND",
    "compile.torch": "kgauge.fusion.backend.custom_op:call_in_graph",
    "executor.ray": "kgauge.tuner.executors.ray:RayExecutor",
    "executor.distributed": "kgauge.tuner.executors.distributed:DistributedExecutor",
    "autotune.triton": "kgauge.tuner.candidates.triton:adapt",
}


def exists(name: str) -> bool:
    return name in _TABLE


@functools.cache
def load(name: str) -> Any:
    module, _, attribute = _TABLE[name].partition(":")
    return getattr(importlib.import_module(module), attribute)
