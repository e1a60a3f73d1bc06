"""All that a trace recorded, as plain data on the clock of `time.monotonic_ns()`."""

import bisect
import dataclasses
from collections.abc import Iterable, Sequence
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
AUTOGRAD_THREAD = "pt_autograd"  # how the names of torch's threads for the backward pass begin

SPAN = np.dtype([(name, "<i8") for name in ("name", "thread", "start_ns", "end_ns")])
# An operator's role. The dispatcher runs the last two itself. A wrapper only calls those, or is a part of one.
WRAPPER, VIEW, WORK = range(3)
OPERATOR = np.dtype(
    [("start_ns", "<i8"), ("end_ns", "<i8"), ("thread", "<i8"), ("site", "<i4"), ("role", "u1"), ("backward", "?")]
    + [("forward_ns", "<i8")]  # in a backward pass, when the forward operator began; else 0
    + [(name, "<i4") for name in ("name", "overload", "inputs", "outputs")]  # indices into the texts
    + [(name, "<i4") for name in ("inputs_at", "input_count", "outputs_at", "output_count")]  # slices of the storages
)
POSITION = np.dtype([("at_ns", "<i8"), ("thread", "<i8"), ("site", "<i4")])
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


@dataclasses.dataclass(frozen=True)
class Spans:
    """Many named stretches of host time."""

    rows: NDArray[Any] = dataclasses.field(default_factory=lambda: np.empty(0, SPAN))
    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, spans: Iterable[Span]) -> "Spans":
        names: dict[str, int] = {}
        rows = np.array([(names.setdefault(name, len(names)), *rest) for name, *rest in spans], SPAN)
        return cls(rows, tuple(names))

    def __len__(self) -> int:
        return len(self.rows)

    def joined(self, other: "Spans") -> "Spans":
        if not len(other):
            return self
        names = {name: number for number, name in enumerate(self.names)}
        added, known = other.rows.copy(), list(self.names)
        for name in other.names:
            if names.setdefault(name, len(known)) == len(known):
                known.append(name)
        added["name"] = np.array([names[name] for name in other.names])[added["name"]]
        return Spans(np.concatenate([self.rows, added]), tuple(known))

    def since(self, start_ns: int) -> "Spans":
        if not (self.rows["start_ns"] < start_ns).any():
            return self
        rows = self.rows[self.rows["end_ns"] >= start_ns]
        rows["start_ns"] = np.maximum(rows["start_ns"], start_ns)
        return Spans(rows, self.names)


class Place(NamedTuple):
    """A line of Python."""

    file: str = ""
    line: int = 0
    function: str = ""
    text: str = ""

    def __str__(self) -> str:
        """Short: an installed file from its package on, and any other with its folder left out."""
        _, installed, path = self.file.rpartition("-packages/")
        return (
            f"{path if installed or self.file[0] != '/' else self.file.rpartition('/')[2]}:{self.line}"
            if self.file
            else ""
        )


class Site(NamedTuple):
    """What a Python stack says about the work that it asks for."""

    place: Place = Place()  # the innermost frame outside the frameworks and the standard library
    module: str = ""
    caller: Place = Place()  # the innermost one that is in no installed package either
    doing: str = (
        ""  # a cause of idle time, if the stack passes through a compiler, an import, a data loader or a collective
    )
    entry: Place = Place()  # the line that called into that


@dataclasses.dataclass(frozen=True)
class Operators:
    """What `ops=True` adds. Text 0 is empty, and site 0 is unknown."""

    rows: NDArray[Any] = dataclasses.field(default_factory=lambda: np.empty(0, OPERATOR))  # by start
    texts: tuple[str, ...] = ("",)  # names, and arguments as JSON
    storages: NDArray[np.uint64] = dataclasses.field(default_factory=lambda: np.empty(0, np.uint64))  # of each tensor
    sites: tuple[Site, ...] = (Site(),)
    calls: NDArray[Any] = dataclasses.field(default_factory=lambda: np.empty(0, POSITION))  # those made from Python
    stalls: NDArray[Any] = dataclasses.field(default_factory=lambda: np.empty(0, POSITION))  # sampled while nothing ran


@dataclasses.dataclass(frozen=True)
class Samples:
    """The counters of one GPU over time."""

    device: int = 0
    metrics: tuple[str, ...] = ()
    times_ns: NDArray[np.int64] = dataclasses.field(default_factory=lambda: np.empty((0, 2), np.int64))  # start, end
    values: NDArray[np.float64] = dataclasses.field(default_factory=lambda: np.empty((0, 0)))  # [sample, metric]


@dataclasses.dataclass
class Recorded:
    start_ns: int
    end_ns: int
    ran_on: str
    zones: Spans = dataclasses.field(default_factory=Spans)
    own_work: list[Span] = dataclasses.field(default_factory=list)
    thread_names: dict[int, str] = dataclasses.field(default_factory=dict)
    activity: dict[str, Activity] = dataclasses.field(default_factory=dict)  # by platform
    launches: list[ScopedLaunch] = dataclasses.field(default_factory=list)
    plots: list[Plot] = dataclasses.field(default_factory=list)
    counter_ranges: list[LiveRange] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    clock_error_ns: int = 0
    ranges: Spans = dataclasses.field(default_factory=Spans)  # NVTX's and record_function's
    operators: Operators | None = None
    samples: Samples = dataclasses.field(default_factory=Samples)
    rank: int | None = None
    scope_totals: Any = None  # from a file that holds only some of the scopes: the statistics of all

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first release pickled fewer fields, and its zones as a list."""
        vars(self).update(vars(Recorded(0, 0, "")) | state)
        if isinstance(state["zones"], list):
            self.zones = Spans.of(state["zones"])

    @property
    def platform(self) -> str:
        """The one whose work the analyses are about."""
        return "cuda" if "cuda" in self.activity or not self.ran_on.startswith("sim") else "sim"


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


def strings(table: Sequence[str], indices: NDArray[Any]) -> NDArray[np.object_]:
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
            "name": strings([d.name(scope) for scope in ids], d.scope),
            "kernel": launch.kernel,
            "role": strings([launch.role_name(role) for role in roles], d.warps["role"][d.warp]),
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
