"""Follows each kernel and copy to the call that queued it, and from there to its operator, line and zones."""

import functools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgauge.cupti.activity_rows import CALL, Activity
from kgauge.timeline.analysis.intervals import Indices, Nesting, groups, latest, pick
from kgauge.timeline.recorded import AUTOGRAD_THREAD, KINDS, Columns, Operators, Recorded, strings

_MAX_SHAPES = 8
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32"}
_DTYPES |= {
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


def dtype_name(recorded: str) -> str:
    """From the name that torch's C++ has for it."""
    return _DTYPES.get(recorded, recorded.lower())


def tensors_in(arguments: Any) -> Iterator[dict[str, Any]]:
    if isinstance(arguments, list):
        for item in arguments:
            yield from tensors_in(item)
    elif isinstance(arguments, dict) and "shape" in arguments:
        yield arguments


@functools.lru_cache(maxsize=1 << 12)
def shapes_text(arguments: str) -> str:
    """Such as "float32[8, 64], float32[64]"."""
    found = [f"{dtype_name(x['dtype'])}{x['shape']}" for x in tensors_in(json.loads(arguments or "[]"))]
    more = [f"and {len(found) - _MAX_SHAPES} more"] * (len(found) > _MAX_SHAPES)
    return ", ".join(found[:_MAX_SHAPES] + more)


class Attribution:
    """Arrays with one entry for each row of one platform's activity. -1 stands for none."""

    def __init__(self, recorded: Recorded, platform: str | None = None) -> None:
        self.recorded, self.platform = recorded, platform or recorded.platform
        self.found = found = recorded.activity.get(self.platform, Activity())
        self.operators = recorded.operators or Operators()
        self.is_work = found["kind"] != CALL
        calls = np.flatnonzero(~self.is_work)
        calls = calls[np.argsort(found["correlation"][calls], kind="stable")]
        call = pick(calls, np.searchsorted(found["correlation"][calls], found["correlation"]), -1)
        call[pick(found["correlation"], call) != found["correlation"]] = -1
        self.call: Indices = np.where(self.is_work, call, np.arange(len(found)))
        self.thread = pick(found["thread"].astype(np.int64), self.call, -1)
        self.called_ns = pick(found["start_ns"], self.call)

    @functools.cached_property
    def nesting(self) -> Nesting:
        return Nesting.of(self.operators.rows)

    @functools.cached_property
    def op(self) -> Indices:
        """The innermost, as torch.profiler has it: `addmm`, and not the `linear` around it."""
        return self.nesting.innermost(self.thread, self.called_ns)

    @functools.cached_property
    def site(self) -> NDArray[np.int32]:
        rows, marks = self.operators.rows, self.operators.calls
        mark = latest(marks["thread"], marks["at_ns"], self.thread, self.called_ns)
        marked = pick(marks["site"], mark) * (pick(marks["at_ns"], mark) == self.called_ns)
        of_operator = pick(rows["site"], self.op)
        return np.where((marked > 0) & ~(pick(rows["backward"], self.op) & (of_operator > 0)), marked, of_operator)

    @functools.cached_property
    def _callers_of_backward(self) -> dict[int, int]:
        names, launches = self.recorded.thread_names, np.flatnonzero(self.is_work & (self.call >= 0))
        helpers = [thread for thread, name in names.items() if AUTOGRAD_THREAD in name]
        threads = self.thread[launches[np.argsort(self.called_ns[launches], kind="stable")]]
        is_helper = np.isin(threads, helpers)
        before = np.maximum.accumulate(np.where(is_helper, -1, np.arange(len(threads))))
        main = next((thread for thread, name in names.items() if name == "MainThread"), -1)
        return {t: int(pick(threads, before[at[:1]], main)[0]) for t, at in groups(threads) if t in helpers}

    def owner(self, threads: NDArray[Any]) -> Indices:
        """A backward pass runs on a thread of torch's, for the thread that launched last before it began."""
        owners = threads.astype(np.int64)
        for helper, caller in self._callers_of_backward.items():
            owners[threads == helper] = caller
        return owners

    def zones_around(self) -> Iterator[tuple[tuple[str, ...], Indices, Indices]]:
        """Steps outwards through the zones, then the ranges. Each gives names, rows, and each row's name by number."""
        owners = self.owner(self.thread)
        for spans in (self.recorded.zones, self.recorded.ranges):
            if len(spans) and len(self.found):
                nesting = Nesting.of(spans.rows)
                for threads in (self.thread, np.where(owners != self.thread, owners, -1)):
                    for rows, around in nesting.outwards(nesting.innermost(threads, self.called_ns)):
                        yield spans.names, rows, spans.rows["name"][around]

    @functools.cached_property
    def zone(self) -> NDArray[np.object_]:
        zones, named = np.full(len(self.found), "", object), np.zeros(len(self.found), bool)
        for names, rows, numbers in self.zones_around():
            new = ~named[rows]
            zones[rows[new]], named[rows] = strings(names, numbers[new]), True
        return zones

    def labels(self) -> Columns:
        """The columns that say where each row comes from."""
        rows, texts, sites = self.operators.rows, self.operators.texts, self.operators.sites
        used, which = np.unique(pick(rows["inputs"], self.op), return_inverse=True)
        return {
            "op": strings(texts, pick(rows["name"], self.op)),
            "shapes": strings([shapes_text(texts[text]) for text in used.tolist()], which),
            "module": strings([site.module for site in sites], self.site),
            "zone": self.zone,
            "file": strings([site.place.file for site in sites], self.site),
            "line": np.array([site.place.line for site in sites], np.int32)[self.site],
        }


def activity_columns(recorded: Recorded) -> Columns:
    parts = [
        {
            "name": strings(found.labels, found["label"]),
            "kind": strings(KINDS, found["kind"]),
            "platform": np.full(len(found), platform, object),
            **{name: found[name] - recorded.start_ns for name in ("start_ns", "end_ns")},
            **{name: found[name] for name in ("device", "stream", "thread", "correlation", "graph", "nbytes")},
            **{name: found[name] for name in ("registers", "shared_bytes")},
            **{f"{name}_{axis}": found[name][:, i] for name in ("grid", "block") for i, axis in enumerate("xyz")},
            **Attribution(recorded, platform).labels(),
        }
        for platform, found in (recorded.activity or {"sim": Activity()}).items()
    ]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
