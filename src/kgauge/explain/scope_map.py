"""Reduces any number of scopes to a small picture: how many warps were inside each one, by SM and by time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BINS = 240
MAX_NAMES, MAX_KERNELS = 6, 3


class ScopeMap(NamedTuple):
    kernel: str
    span_us: float
    warps: dict[str, NDArray[np.float64]]  # by scope name: the mean number of warps, [SM, time bin]
    names_left_out: int


def scope_maps(scopes: Mapping[str, NDArray[Any]]) -> list[ScopeMap]:
    """One map for the first launch of each kernel in `t.scopes()`."""
    lasting = ~scopes["instant"].astype(bool)
    launches, first_rows = np.unique(scopes["launch"][lasting], return_index=True)
    firsts: dict[str, int] = {}
    for launch, kernel in zip(launches.tolist(), scopes["kernel"][lasting][first_rows], strict=True):
        firsts.setdefault(kernel, launch)
    return [
        _map(kernel, {name: column[lasting & (scopes["launch"] == launch)] for name, column in scopes.items()})
        for kernel, launch in list(firsts.items())[:MAX_KERNELS]
    ]


def _map(kernel: str, scopes: Mapping[str, NDArray[Any]]) -> ScopeMap:
    start = scopes["start_ns"] - scopes["start_ns"].min()
    end = start + scopes["duration_ns"]
    span_ns, sm = max(float(end.max()), 1.0), scopes["sm"].astype(np.int64)
    masks = {name: scopes["name"] == name for name in dict.fromkeys(scopes["name"].tolist())}
    longest = sorted(masks, key=lambda name: -scopes["duration_ns"][masks[name]].sum())[:MAX_NAMES]
    sms, scale = int(sm.max()) + 1, BINS / span_ns
    warps = {
        name: _begun(sm[mask], start[mask] * scale, sms) - _begun(sm[mask], end[mask] * scale, sms)
        for name, mask in masks.items()
        if name in longest
    }
    return ScopeMap(kernel, span_ns / 1e3, warps, len(masks) - len(warps))


def _begun(sm: NDArray[np.int64], at: NDArray[np.float64], sms: int) -> NDArray[np.float64]:
    """How many of the moments `at`, which are in bins, have passed: the mean over each bin."""
    whole = np.minimum(at.astype(np.int64), BINS)
    cell, part, cells = sm * (BINS + 2) + whole, at - whole, sms * (BINS + 2)
    steps = np.bincount(cell, 1 - part, cells) + np.bincount(cell + 1, part, cells)
    return np.cumsum(steps.reshape(sms, BINS + 2), axis=1, dtype=np.float64)[:, :BINS]
