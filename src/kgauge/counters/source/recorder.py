"""Gathers a KernelRecording of each kernel of a call, on a GPU."""

import contextlib
import dataclasses
import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from kgauge.counters.launches import Work
from kgauge.counters.metrics.overview import DURATION
from kgauge.counters.metrics.units import EXECUTED, LOADED_SECTORS, STORED_SECTORS
from kgauge.counters.replay import Replay
from kgauge.counters.results import CountedKernel
from kgauge.counters.source import elf, lines
from kgauge.counters.source.counting import InstructionCounter, Outcome, Repeat
from kgauge.counters.source.disassembly import Disassembled, disassemble
from kgauge.counters.source.machine_code import with_code
from kgauge.counters.source.recording import Counts, Instruction, KernelRecording
from kgauge.counters.source.sampling import CallSamples, Compiled, Stalls, sample
from kgauge.cupti import capture, holder
from kgauge.cupti.activity_rows import demangle
from kgauge.errors import KgaugeError
from kgauge.runtime.cuda import driver
from kgauge.runtime.cuda.platform import CudaPlatform
from kgauge.runtime.platform import LaunchConfig

MAX_COUNTED, _COUNTED_SHARE = 6, 0.05  # each takes a child process, and most of a second
_WHOLE_GRAPH = 0.9  # a kernel with this share of a graph's time is given the graph's counters
_SAME_WORK, _STRAY = 0.1, 100
_ATOMIC = re.compile(r"\b(RED|ATOM)G?\b")  # the hardware counts their sectors apart
_NO_COUNTS = "It has no counts by instruction: {}."
_MINOR = (
    f"only a call's {MAX_COUNTED} longest kernels get them, from {_COUNTED_SHARE:.0%} of its time. Profile it alone"
)
_IN_GRAPH = "a graph hides its kernels' arguments. Profile the function that was captured"
_SHARED = "Its samples are those of all the graph's kernels of this name, which cannot be told apart."
_NO_SAMPLES = "It is too short to have been sampled."


@dataclasses.dataclass
class _Group:
    """Launches of one function with one shape."""

    work: list[Work]
    number: int | None  # of the first, among the launches outside graphs
    function: Compiled | None = None
    stalls: Stalls = dataclasses.field(default_factory=lambda: defaultdict(Counter))
    cubin: bytes | None = None
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def duration_us(self) -> float:
        return sum(item.duration_us for item in self.work)


def record(
    platform: CudaPlatform,
    replay: Replay,
    work: Sequence[Work],
    counted: Sequence[CountedKernel],
    counter: InstructionCounter,
) -> list[KernelRecording]:
    kernels = [item for item in work if item.kind == "kernel"]
    with contextlib.ExitStack() as held:
        for facility in ("profiler", "activity"):
            held.enter_context(holder.hold(facility, "kg.profile"))
        held.enter_context(platform.context.active())
        held.enter_context(capture.afresh())
        samples = sample(platform, replay, kernels)
        groups = _grouped(kernels, samples, capture.cubins())
        with ThreadPoolExecutor(8) as pool:
            listings = pool.map(_listing, groups)
            outcomes = _counts(platform, replay, groups, samples, counter)
    counters = _counters(groups, work, counted)
    return list(map(functools.partial(_recording, samples), groups, listings, outcomes, counters))


def _grouped(kernels: Sequence[Work], samples: CallSamples, cubins: Mapping[int, list[bytes]]) -> list[_Group]:
    by_shape: dict[Work, list[_Group]] = defaultdict(list)
    groups, number = [], -1
    for kernel in kernels:
        number += not kernel.graph_launch
        function, stalls = (None, {}) if kernel.graph_launch else samples.by_launch.get(number, (None, {}))
        alike = by_shape[kernel.shape]
        group = next((g for g in alike if None in (function, g.function) or g.function == function), None)
        if group is None:
            groups.append(group := _Group([], None if kernel.graph_launch else number))
            alike.append(group)
        group.work.append(kernel)
        group.function = group.function or function
        for offset, reasons in stalls.items():
            group.stalls[offset].update(reasons)
    unplaced = [group for group in groups if group.function is None]
    for group in unplaced:
        name = group.work[0].name
        named = [function for function in samples.by_function if demangle(function.symbol) == name]
        if named and (group.number is None or not samples.by_launch):
            group.function = min(named, key=functools.partial(_register_gap, group, cubins))
            group.stalls = samples.by_function[group.function]
            group.notes += [_SHARED] * (len(named) > 1 or sum(g.work[0].name == name for g in unplaced) > 1)
    for group in groups:
        group.cubin = group.function and _cubin_of(group.function, cubins)
    return groups


def _cubin_of(function: Compiled, cubins: Mapping[int, list[bytes]]) -> bytes | None:
    return next((c for c in cubins.get(function.checksum, ()) if elf.read_function(c, function.symbol)), None)


def _register_gap(group: _Group, cubins: Mapping[int, list[bytes]], function: Compiled) -> int:
    compiled = (cubin := _cubin_of(function, cubins)) and elf.read_function(cubin, function.symbol)
    return abs((compiled.registers if compiled else 0) - group.work[0].registers)


def _listing(group: _Group) -> list[Disassembled] | str:
    """The machine code, or why there is none."""
    if group.function is None:
        return _NO_SAMPLES
    if not (group.cubin and (compiled := elf.read_function(group.cubin, group.function.symbol))):
        return "CUPTI did not give its machine code."
    try:
        return disassemble(group.cubin, compiled)
    except KgaugeError as error:
        return f"It has no lines and no machine code. {error}"


def _counts(
    platform: CudaPlatform, replay: Replay, groups: Sequence[_Group], samples: CallSamples, counter: InstructionCounter
) -> list[Outcome]:
    possible = [group for group in groups if group.number is not None and group.cubin and samples.launches]
    least_us = _COUNTED_SHARE * sum(group.duration_us for group in groups)
    longest = sorted(possible, key=lambda group: -group.duration_us)[:MAX_COUNTED]
    chosen = longest[:1] + [group for group in longest[1:] if group.duration_us >= least_us]
    outcomes: dict[int | None, Outcome] = {None: _IN_GRAPH}
    if chosen:
        free_bytes, _ = driver.check(platform.api.cuMemGetInfo(), "read the free memory")
        numbers = {group.number or 0 for group in chosen}
        launches = replay.run(capture.launches(int(platform.context.handle), numbers, free_bytes // 2))
        repeats = dict(_repeats(chosen, launches, samples, outcomes))
        outcomes |= zip(repeats, counter.count(list(repeats.values())), strict=True)
    otherwise = _MINOR if possible else "its launch could not be watched"
    return [outcomes.get(group.number, otherwise) for group in groups]


def _repeats(
    groups: Sequence[_Group],
    launches: Sequence[capture.SeenLaunch],
    samples: CallSamples,
    refused: dict[int | None, Outcome],
) -> Iterator[tuple[int, Repeat]]:
    same = [launch.symbol for launch in launches] == [launch.symbol for launch in samples.launches]
    for group in groups:
        assert group.number is not None and group.cubin and group.function
        if not same or (launch := launches[group.number]).arguments is None:
            refused[group.number] = (same and launch.refusal) or "the call launched other kernels this time"
            continue
        first = group.work[0]
        config = LaunchConfig(first.grid, first.block, launch.dynamic_shared_bytes, launch.cluster)
        yield (
            group.number,
            Repeat(group.cubin, launch.symbol, config, launch.arguments, launch.copies, first.duration_us),
        )


def _counters(
    groups: Sequence[_Group], work: Sequence[Work], counted: Sequence[CountedKernel]
) -> list[dict[str, float]]:
    """Those of each group's first launch."""
    alone = [each.values for each in counted if each.kind == "kernel"]
    graph_launches = dict.fromkeys(item.graph_launch for item in work if item.graph_launch)
    graphs = dict(zip(graph_launches, (each for each in counted if each.kind == "graph"), strict=False))

    def of(group: _Group) -> dict[str, float]:
        if group.number is not None:
            return alone[group.number] if alone else {}
        launch = group.work[0].graph_launch
        own = [item.duration_us for item in group.work if item.graph_launch == launch]
        if (whole := graphs.get(launch)) is None or sum(own) < _WHOLE_GRAPH * whole.duration_us:
            return {}
        # A graph's range includes idle time, which dilutes each share of peak.
        dilution = whole.values[DURATION] / 1e3 / whole.duration_us
        return {name: value * dilution if ".pct" in name else value / len(own) for name, value in whole.values.items()}

    return [{name: value for name, value in of(group).items() if value == value} for group in groups]


def _recording(
    samples: CallSamples, group: _Group, code: list[Disassembled] | str, outcome: Outcome, counters: dict[str, float]
) -> KernelRecording:
    seen = samples.launches[group.number] if group.number is not None and samples.launches else None
    compiled = group.cubin and group.function and elf.read_function(group.cubin, group.function.symbol)
    local_bytes = seen.local_bytes if seen else compiled.local_bytes if compiled else None
    recording = KernelRecording(group.work[0], len(group.work), group.duration_us, local_bytes, counters=counters)
    if isinstance(code, str):
        bare = tuple(Instruction(offset, stalls=dict(group.stalls[offset])) for offset in sorted(group.stalls))
        return dataclasses.replace(recording, instructions=bare, notes=(*group.notes, code))
    assert group.cubin and group.function
    if not isinstance(outcome, str):
        outcome = disagreement([(each.text, outcome.get(each.offset, Counts())) for each in code], counters) or outcome
    notes = (*group.notes, *([_NO_COUNTS.format(outcome)] if isinstance(outcome, str) else []))
    origin = lines.origin(group.cubin, group.function.symbol, code)
    counts = {} if isinstance(outcome, str) else outcome
    return with_code(dataclasses.replace(recording, notes=notes), code, origin, group.stalls, counts)


def disagreement(counted: Sequence[tuple[str, Counts]], counters: Mapping[str, float]) -> str | None:
    """Holds a repeat against the real launch. The child lacks the values of a module's own variables, for one."""
    sectors = sum(counts.sectors for text, counts in counted if not _ATOMIC.search(text))
    totals = {
        "instructions": (sum(counts.executed for _, counts in counted), [EXECUTED]),
        "sectors": (sectors, [LOADED_SECTORS, STORED_SECTORS]),
    }
    for what, (repeated, metrics) in totals.items():
        really = sum(counters.get(metric, math.nan) for metric in metrics)
        if abs(repeated - really) > _SAME_WORK * really + _STRAY:
            return f"repeated alone it had {repeated:,} {what}, and in the call {really:,.0f}"
    return None
