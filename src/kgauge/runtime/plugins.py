"""The one table of dotted names through which lower layers reach code above them, on first use."""

import functools
import importlib
from typing import Any

_TABLE = {
    # Array libraries, by the top-level module of an array's type.
    "library.torch": "kgauge.integrations.torch_arrays:LIBRARY",
    "library.cupy": "kgauge.integrations.cupy_arrays:LIBRARY",
    "library.numpy": "kgauge.integrations.numpy_arrays:LIBRARY",
    # How each library spells pointwise functions.
    "frontend.torch": "kgauge.integrations.torch_fuse.frontend:FRONTEND",
    "frontend.cupy": "kgauge.integrations.cupy_frontend:FRONTEND",
    "frontend.numpy": "kgauge.integrations.numpy_frontend:FRONTEND",
    "compile.torch": "kgauge.integrations.torch_fuse.custom_op:call_in_graph",
    "executor.ray": "kgauge.integrations.ray_executor:RayExecutor",
    "executor.distributed": "kgauge.integrations.distributed_executor:DistributedExecutor",
    "autotune.triton": "kgauge.integrations.triton_autotune:adapt",
    "view.notebook": "kgauge.report.notebook:to_html",
}


def exists(name: str) -> bool:
    return name in _TABLE


@functools.cache
def load(name: str) -> Any:
    module, _, attribute = _TABLE[name].partition(":")
    return getattr(importlib.import_module(module), attribute)
