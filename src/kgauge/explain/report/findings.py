"""The few things in a trace that cost most, each with its line and its cure."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from kgauge.timeline.analysis.gaps import Gap
from kgauge.timeline.analysis.summary import duration_text
from kgauge.timeline.recorded import Place
from kgauge.timeline.trace import Trace

if TYPE_CHECKING:
    from kgauge.timeline.collectors.fusion_trials import Fusion

MAX_FINDINGS = 5
_SMALLEST_SHARE = 0.002
_SPREAD = ("launch", "latency")  # one fault, which shows a little at every line
_CURABLE_LATENCY = 0.5  # a pause of 1.4 µs between traced kernels is still 0.7 µs in a graph
_ADVICE = {
    "launch": (
        "The host launches work more slowly than the GPU runs it",
        'Capture the step in a CUDA graph (torch.compile with mode="reduce-overhead"), fuse small operators, '
        "or use a larger batch.",
    ),
    "latency": (
        "The GPU pauses between kernels that are already queued",
        "Launch fewer, longer kernels: fuse small operators, or capture a CUDA graph. A long pause is a wait for "
        "another stream or GPU.",
    ),
    "python": (
        "The GPU waits for host code",
        "Make this code faster, move it to another process, or queue the next GPU work before it.",
    ),
    "wait": (
        "The host waits for the GPU, which then runs dry",
        "Keep the value on the GPU: add it up there and read it every so many steps, and branch with torch.where.",
    ),
    "pageable copy": (
        "A copy from or to pageable memory holds up the host and the GPU",
        "Pin the host memory (pin_memory=True) and pass non_blocking=True, or make the tensor on the GPU once.",
    ),
    "copy": (
        "The GPU computes nothing during a copy",
        "Copy on a second stream while the previous batch computes, or copy fewer bytes.",
    ),
    "allocation": (
        "The GPU waits for the driver to allocate or free memory",
        "Reuse buffers, leave empty_cache() out of the loop, and keep shapes steady or set "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    ),
    "compilation": (
        "The GPU waits while kernels are compiled, tuned or loaded",
        "Warm up first. If it recurs, shapes are changing: pad them, or mark them dynamic.",
    ),
    "data loading": (
        "The GPU waits for the data loader",
        "Give it more workers (num_workers, persistent_workers=True), or do less for each sample.",
    ),
    "communication": (
        "Communication is not hidden behind computation",
        "Overlap it (async_op=True, smaller buckets) or send less. "
        "A slow rank looks the same: report all ranks together.",
    ),
}


@dataclasses.dataclass(frozen=True)
class TraceFinding:
    code: str  # a gap's cause, or "fusion"
    message: str
    cost_us: float
    count: int
    cure: str
    file: str = ""
    line: int = 0
    text: str = ""
    details: tuple[str, ...] = ()

    @property
    def where(self) -> str:
        return str(Place(self.file, self.line))


def recurring_us(gap: Gap) -> float:
    return 0.0 if gap.cause == "tracing" else gap.total_us - gap.once_us


def findings(trace: Trace, fusions: Iterable["Fusion"] = ()) -> list[TraceFinding]:
    """First those whose cure saves most. What is paid only once, such as start-up, is left out."""
    grouped: dict[object, list[Gap]] = defaultdict(list)
    for gap in sorted(trace.gaps(), key=recurring_us, reverse=True):
        if recurring_us(gap) > 0:
            grouped[gap.cause if gap.cause in _SPREAD else (gap.cause, gap.file, gap.line)].append(gap)
    found = [*map(_of_gaps, grouped.values()), *map(_of_fusion, fusions)]
    found.sort(key=lambda finding: -finding.cost_us * (_CURABLE_LATENCY if finding.code == "latency" else 1))
    return [finding for finding in found if finding.cost_us >= _SMALLEST_SHARE * steady_us(trace)][:MAX_FINDINGS]


def once_us(trace: Trace) -> dict[str, float]:
    """The idle time that a longer run would not pay again, by cause, for the mean GPU."""
    by_cause: dict[str, float] = defaultdict(float)
    devices = len({gap.device for gap in trace.gaps()})
    for gap in trace.gaps():
        by_cause[gap.cause] += (gap.total_us - recurring_us(gap)) / devices
    return {cause: us for cause, us in sorted(by_cause.items(), key=lambda item: -item[1]) if us >= 0.05}


def steady_us(trace: Trace) -> float:
    return max(trace.summary().wall_us - sum(once_us(trace).values()), 1e-3)


def _of_gaps(gaps: Sequence[Gap]) -> TraceFinding:
    first = next((gap for gap in gaps if gap.file), gaps[0])
    details = [f"Called from {first.caller}."] * bool(first.caller) + [f"Mostly inside {first.inside}."] * bool(
        first.inside
    )
    lines = [gap for gap in gaps if gap.file]
    if first.cause in _SPREAD and len(lines) > 1:
        longest = ", ".join(f"{Place(gap.file, gap.line)} ({duration_text(recurring_us(gap))})" for gap in lines[:3])
        details.append(f"It is spread over {len(lines):,} lines, most of all {longest}.")
    (message, cure), cost_us, count = _ADVICE[first.cause], sum(map(recurring_us, gaps)), sum(gap.count for gap in gaps)
    return TraceFinding(first.cause, message, cost_us, count, cure, first.file, first.line, first.text, tuple(details))


def _of_fusion(fusion: "Fusion") -> TraceFinding:
    message = f"{len(fusion.ops)} operators can be fused"
    before, after = duration_text(fusion.total_us), duration_text(fusion.fused_us)
    tried = f"Built, checked and timed at the recorded shapes: {before} becomes {after}."
    details = (", ".join(op.removeprefix("aten::") for op in fusion.ops) + ".", tried)
    cure = "Put them in a function, and call it through kg.fuse."
    return TraceFinding(
        "fusion", message, fusion.saved_us, fusion.count, cure, fusion.file, fusion.line, fusion.text, details
    )
