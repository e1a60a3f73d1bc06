"""Which operators do the work, and on sim, the kernels that they stand for."""

import dataclasses
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgauge.compat import torch_tracing
from kgauge.cupti.activity_rows import CALL, KERNEL, ROW, Activity
from kgauge.timeline.analysis.intervals import Nesting
from kgauge.timeline.recorded import VIEW, WORK, WRAPPER, Operators

_ALLOCATES = (
    "aten::empty",
    "aten::new_empty",
    "aten::_unsafe_view",
    "aten::resize_",
    "aten::set_",
    "aten::record_stream",
)
_NO_KERNEL = ("aten::_local_scalar_dense", "aten::is_", "aten::_has_", "c10d::", "_c10d_functional::", "profiler::")


def role_of(name: str, overload: str | None, device: str) -> int:
    """It asks torch, if that is loaded. Without an `overload`, the first one answers."""
    operator = torch_tracing.overload_named(name, overload) if "torch" in sys.modules else None
    if operator is None or torch_tracing.is_composite(operator, device):
        return WRAPPER
    reshapes_in_place = sys.modules["torch"].Tag.inplace_view in operator.tags
    return VIEW if operator.is_view or reshapes_in_place or name.startswith(_ALLOCATES) else WORK


def outermost(rows: NDArray[Any], roles: NDArray[Any]) -> NDArray[Any]:
    """The roles, with every operator inside one that does work made a part of that."""
    nesting = Nesting.of(rows)
    return np.where(nesting.nearest(roles != WRAPPER, nesting.parent) >= 0, WRAPPER, roles)


def with_operators_as_kernels(launched: Activity, operators: Operators) -> Activity:
    """On sim the CPU is the device, so an operator that computes is its own kernel, unless it launches one."""
    rows, calls = operators.rows, launched.rows[launched["kind"] == CALL]
    computes = (rows["role"] == WORK) & ~np.array([text.startswith(_NO_KERNEL) for text in operators.texts])[
        rows["name"]
    ]
    nesting = Nesting.of(rows)
    for _, around in nesting.outwards(nesting.innermost(calls["thread"], calls["start_ns"])):
        computes[around] = False
    rows, labels = rows[computes], {label: number for number, label in enumerate(launched.labels or ("launch",))}
    used, which = np.unique(rows["name"], return_inverse=True)
    label_of = np.array([labels.setdefault(operators.texts[text], len(labels)) for text in used.tolist()], np.int64)
    added = np.zeros((len(rows), 2), ROW)
    added["start_ns"], added["end_ns"] = rows["start_ns"][:, None], rows["end_ns"][:, None]
    added["correlation"] = (launched["correlation"].max(initial=0) + 1 + np.arange(len(rows)))[:, None]
    added["kind"], added["thread"][:, 0], added["label"][:, 1] = (CALL, KERNEL), rows["thread"], label_of[which]
    every = np.concatenate([launched.rows, added.ravel()])
    return dataclasses.replace(launched, rows=every[np.argsort(every["start_ns"], kind="stable")], labels=tuple(labels))
