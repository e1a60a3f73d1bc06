"""Gives the operators of a backward pass the lines of their forward operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgauge.compat.torch_tracing import BACKWARD_STEP
from kgauge.timeline.analysis.intervals import Indices, Nesting, latest, pick
from kgauge.timeline.recorded import Site


def link_backward(
    rows: NDArray[Any], texts: Sequence[str], sites: Sequence[Site], keys: Indices, is_node: NDArray[np.bool_]
) -> None:
    """Sets "site", "backward" and "forward_ns". A node has the key of the operator that made it; -1 is no key."""
    nesting, everyone = Nesting.of(rows), np.arange(len(rows))
    is_step = np.array([text.startswith(BACKWARD_STEP) for text in texts])[rows["name"]]
    # Several operators may see one number. The last of them made the node.
    forward = np.flatnonzero((keys >= 0) & ~is_node & ~is_step)[::-1]
    known, first = np.unique(keys[forward], return_index=True)
    nodes = np.flatnonzero(is_node)
    at = np.searchsorted(known, keys[nodes])
    made_by = np.where((keys[nodes] >= 0) & (pick(known, at, -1) == keys[nodes]), pick(forward[first], at, -1), -1)
    steps = np.where(pick(is_step, nesting.parent[nodes], False), nesting.parent[nodes], nodes)
    is_step[steps] = True
    step_of = nesting.nearest(is_step, everyone)
    own, linked = rows["site"].copy(), np.zeros(len(rows), np.int32)
    linked[steps] = pick(own, made_by)
    # Accumulating a parameter's gradient has no forward operator. It belongs with the node that made the gradient.
    found, missing = steps[made_by >= 0], steps[made_by < 0]
    before = latest(rows["thread"][found], rows["start_ns"][found], rows["thread"][missing], rows["start_ns"][missing])
    accumulates = np.array(["AccumulateGrad" in text for text in texts])[rows["name"][nodes[made_by < 0]]]
    linked[missing] = pick(linked[found], before) * accumulates
    # A checkpoint runs modules again inside the backward pass, and those have true lines of their own.
    has_module = np.array([bool(site.module) for site in sites])
    recomputed = has_module[own] & (own != pick(own, step_of))
    rows["backward"] = (step_of >= 0) & ~recomputed
    forward_ns = np.zeros(len(rows), np.int64)
    forward_ns[steps] = pick(rows["start_ns"], made_by)
    rows["forward_ns"] = pick(forward_ns, step_of) * rows["backward"]
    inherited = pick(linked, step_of)
    rows["site"] = np.where(rows["backward"] & (inherited > 0), inherited, own)
    # What is still unknown, on a thread without Python, goes to the line that was running last.
    unknown, placed = np.flatnonzero(rows["site"] == 0), np.flatnonzero((own > 0) & (step_of < 0))
    unknown = unknown[rows["backward"][unknown]]
    rows["site"][unknown] = pick(own[placed], np.searchsorted(placed, unknown) - 1)
