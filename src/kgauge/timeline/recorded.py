"""All that a trace recorded, as plain data on the clock of `time.monotonic_ns()`."""

import bisect
import dataclasses
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kgauge.counters.live.placement import LiveRange
from kgauge.cupti.activity_rows import KERNEL, Activity
from kgauge.cupti.kernel_names import bare_name
from kgauge.timeline.scopes.decoding import Decoded
from kgauge.timeline.scopes.layout import MARK
from kgauge.timeline.zones import Span

KINDS = ("kernel", "copy", "memset", "call")  # by an activity row's "kind"
Columns = dict[str, NDArray[Any]]
_SLACK_NS, _NEARBY_ROWS = 5000, 512


@dataclasses.dataclass(frozen=True)
class ScopedLaunch:
    kernel: str
    platform: str
    device: int
    decoded: Decoded
    entry_ns: NDArray[np.int64]  # of each warp, on the host's clock
    exit_ns: NDArray[np.int64]

    def start_ns(self, origin_ns: int) -> NDArray[np.float64]:
        d = self.decoded
        return (self.entry_ns - origin_ns)[d.warp] + d.offset * d.ns_per_tick[d.warp]

    def role_name(self, role: int) -> str:
        """From a segment's "role", which is 0 for none."""
        return self.decoded.name(role - 1) if role else ""

    def is_mark(self, scope: int) -> bool:
        return self.decoded.names.get(scope, "").startswith(MARK)


class Plot(NamedTuple):
    name: str
    points: list[tuple[int, float]]


@dataclasses.dataclass
class Recorded:
    start_ns: int
    end_ns: int
    ran_on: str
    zones: list[Span] = dataclasses.field(default_factory=list)
    own_work: list[Span] = dataclasses.field(default_factory=list)
    thread_names: dict[int, str] = dataclasses.field(default_factory=dict)
    activity: dict[str, Activity] = dataclasses.field(default_factory=dict)  # by platform
    launches: list[ScopedLaunch] = dataclasses.field(default_factory=list)
    plots: list[Plot] = dataclasses.field(default_factory=list)
    counter_ranges: list[LiveRange] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    clock_error_ns: int = 0


def kernel_around(found: Activity, device: int, blocks: int, first_ns: int, last_ns: int) -> str:
    """The name of the kernel of this size whose slice best fits the life of a buffer's warps."""
    after = bisect.bisect(found["start_ns"], first_ns + _SLACK_NS)
    near = found.rows[max(after - _NEARBY_ROWS, 0) : after]
    near = near[near["end_ns"] >= last_ns - _SLACK_NS]
    near = near[(near["kind"] == KERNEL) & (near["device"] == device) & (near["grid"].prod(axis=1) == blocks)]
    if not len(near):
        return "kernel"
    best = np.argmin(abs(near["start_ns"] - first_ns) + abs(near["end_ns"] - last_ns))
    return bare_name(found.labels[near["label"][best]])


def _strings(table: list[str], indices: NDArray[Any]) -> NDArray[np.object_]:
    return np.array(table, dtype=object)[indices]  # type: ignore[no-any-return]


def scope_columns(recorded: Recorded) -> Columns:
    types: dict[str, Any] = dict.fromkeys(("name", "kernel", "role", "platform"), object)
    types |= {"launch": np.int32, "sm": np.int16, "block": np.int64, "warp": np.int8, "depth": np.int16}
    types |= dict.fromkeys(("start_ns", "end_ns", "duration_ns"), np.float64) | {"ticks": np.int64, "instant": bool}
    total = sum(len(launch.decoded.warp) for launch in recorded.launches)
    columns, at = {name: np.empty(total, dtype) for name, dtype in types.items()}, 0
    for number, launch in enumerate(recorded.launches):
        d = launch.decoded
        ids, roles = range(int(d.scope.max(initial=0)) + 1), range(int(d.warps["role"].max(initial=0)) + 1)
        start_ns, duration_ns = launch.start_ns(recorded.start_ns), d.duration_ns
        values = {
            "name": _strings([d.name(scope) for scope in ids], d.scope),
            "kernel": launch.kernel,
            "role": _strings([launch.role_name(role) for role in roles], d.warps["role"][d.warp]),
            "platform": launch.platform,
            "launch": number,
            **{name: d.warps[name][d.warp] for name in ("sm", "block", "warp")},
            "depth": d.depth,
            "start_ns": start_ns,
            "end_ns": start_ns + duration_ns,
            "duration_ns": duration_ns,
            "ticks": d.ticks,
            "instant": np.array([launch.is_mark(scope) for scope in ids])[d.scope],
        }
        for name, value in values.items():
            columns[name][at : at + len(d.warp)] = value
        at += len(d.warp)
    return columns


def activity_columns(recorded: Recorded) -> Columns:
    parts = [
        {
            "name": _strings(list(found.labels), found["label"]),
            "kind": _strings(list(KINDS), found["kind"]),
            "platform": np.full(len(found), platform, object),
            **{name: found[name] - recorded.start_ns for name in ("start_ns", "end_ns")},
            **{name: found[name] for name in ("device", "stream", "thread", "correlation", "graph", "nbytes")},
            **{name: found[name] for name in ("registers", "shared_bytes")},
            **{f"{name}_{axis}": found[name][:, i] for name in ("grid", "block") for i, axis in enumerate("xyz")},
        }
        for platform, found in (recorded.activity or {"sim": Activity()}).items()
    ]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
