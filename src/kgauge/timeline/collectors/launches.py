"""Watches launches during a trace, and gives each one that has scopes a buffer of its own."""

import math
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kgauge.cupti.activity_rows import CALL, KERNEL, ROW, Activity
from kgauge.errors import CompileError, InputError, TraceError, UnsupportedError
from kgauge.measure.timers.clock_sync import ClockMap, ClockPoint, read_clocks
from kgauge.runtime import observer
from kgauge.runtime.bounded import BoundedDict
from kgauge.runtime.observer import Launch
from kgauge.runtime.platform import Function, Platform
from kgauge.timeline.analysis import losses
from kgauge.timeline.collectors.base import Clocks, Collector
from kgauge.timeline.recorded import Recorded, ScopedLaunch, kernel_around
from kgauge.timeline.scopes.arena import Arena, ScopeBuffer, graph_arena
from kgauge.timeline.scopes.decoding import Decoded, decode
from kgauge.timeline.scopes.layout import BUFFER_HEADER_BYTES, BufferLayout, ScopeOptions, choose_layout
from kgauge.timeline.scopes.variants import variants_of
from kgauge.timeline.zones import ZoneLog

MAX_SIM_LAUNCHES = 1 << 20
_SAME_CLOCK = ClockMap(0, 0, 0.0, 0)  # sim's is the host's
_NEVER_WRITTEN = (
    "A scope buffer of {} was never written. Its launch did not run, no sampled warp reached KG_TRACE_KERNEL, "
    "or the kernel was built without -DKG_TRACE."
)


class _Variant(NamedTuple):
    function: Function
    takes_buffer: bool


_variants: BoundedDict[tuple[Function, bool], _Variant] = BoundedDict(1024)


def _build_variant(launch: Launch, realtime: bool) -> _Variant:
    programs, takes_buffer = variants_of(launch.program, bool(launch.arguments), realtime)
    failure: Exception | None = None
    for program in programs:
        try:
            function = launch.platform.load(program)
        except (CompileError, UnsupportedError) as error:
            failure = failure or error
            continue
        if not takes_buffer or len(function.parameters) == len(launch.arguments) + 1:
            return _Variant(function, takes_buffer)
    if not programs:
        return _Variant(launch.function, False)
    cause = str(failure or "Its declaration was not found. Pass a kg.scope_buffer: KG_TRACE_KERNEL(buffer).")
    if "kg_scopes_need" in cause:
        cause = "A scope must come after KG_TRACE_KERNEL(), in the kernel or in a __forceinline__ function it calls."
    raise TraceError(f"Cannot build kernel {launch.program.name} with its scopes. {cause}") from failure


class LaunchRecorder(Collector):
    def __init__(self, options: ScopeOptions, zones: ZoneLog, first_clocks: dict[Platform, ClockPoint | None]) -> None:
        self.options, self._zones = options, zones
        self.first_clocks = first_clocks  # it adds each further GPU that has scopes
        self.unrecorded = 0  # launches that came when the buffers were full
        self.lost_sim_launches = 0
        self._arenas: dict[Platform, Arena] = {}
        self._buffers: list[tuple[str | None, ScopeBuffer]] = []
        self._users_buffers: dict[bytes, Platform] = {}
        self._empty: dict[Platform, ScopeBuffer | None] = {}
        self._sim: list[tuple[str, int, Launch, int, int, int]] = []
        self._lock = threading.RLock()
        self._closed = False
        observer.current = self

    def launch(self, launch: Launch) -> None:
        called_ns = time.monotonic_ns()
        if launch.platform.simulated and (listener := self._zones.call_listener) is not None:
            listener(called_ns)
        key = launch.function, self.options.realtime
        if (variant := _variants.get(key)) is None:
            with self._zones.own_work("compile scopes"):
                variant = _variants.put(key, _build_variant(launch, self.options.realtime))
        if variant.function is launch.function:
            return self._run(launch, called_ns)
        if any(self._users_buffers.get(given, launch.platform) is not launch.platform for given in launch.arguments):
            raise InputError("The scope buffer is not on the kernel's device. Pass like=array to kg.scope_buffer.")
        # Held through the launch, so that the trace cannot end, and free the buffer, before the kernel is queued.
        with self._lock:
            if not self._closed and not variant.takes_buffer:
                launch = launch._replace(function=variant.function)
            elif not self._closed:
                blocks, threads = math.prod(launch.config.grid), math.prod(launch.config.block)
                if buffer := self._take(launch.platform, launch.stream, launch.program.name, blocks, threads):
                    added = buffer.layout.header() + (buffer.pointer + BUFFER_HEADER_BYTES).to_bytes(16, "little")
                    launch = launch._replace(function=variant.function, arguments=[added, *launch.arguments])
            self._run(launch, called_ns)

    def _run(self, launch: Launch, called_ns: int) -> None:
        if not launch.platform.simulated:
            return launch.run()
        start_ns = time.monotonic_ns()
        try:
            launch.run()
        finally:
            if len(self._sim) < MAX_SIM_LAUNCHES:
                times = called_ns, start_ns, time.monotonic_ns()
                self._sim.append((launch.program.name, self._zones.thread.id, launch._replace(arguments=()), *times))
            else:
                self.lost_sim_launches += 1

    def buffer_for_user(
        self, platform: Platform, stream: int, name: str | None, blocks: int, threads: int
    ) -> ScopeBuffer | None:
        with self._lock, self._zones.own_work("prepare a scope buffer"):
            if self._closed:
                return None
            if (buffer := self._take(platform, stream, name, blocks, threads)) is None:
                return self._empty_buffer(platform)
            buffer.write_header()
            self._users_buffers[buffer.pointer.to_bytes(8, "little")] = platform
            return buffer

    def _empty_buffer(self, platform: Platform) -> ScopeBuffer | None:
        # Not None, which would make Triton compile another kernel in the middle of the trace.
        if platform not in self._empty:
            buffer = self._empty[platform] = graph_arena(platform).take(BufferLayout(self.options.realtime, 0, 0, 1, 0))
            if buffer is not None:
                buffer.write_header()
        return self._empty[platform]

    def _take(self, platform: Platform, stream: int, name: str | None, blocks: int, threads: int) -> ScopeBuffer | None:
        layout = choose_layout(blocks, -(-threads // 32), self.options)
        capturing = platform.is_capturing(stream)
        if platform not in self._arenas:
            self._arenas[platform] = Arena(platform, self.options.max_bytes)
            if not platform.simulated and platform not in self.first_clocks:
                with self._zones.own_work("read the clocks"):
                    self.first_clocks[platform] = None if capturing else read_clocks(platform)
        arena = graph_arena(platform) if capturing else self._arenas[platform]
        if arena.has_room_ready(layout):
            buffer = arena.take(layout)
        else:
            with self._zones.own_work("allocate scope buffers"):
                buffer = arena.take(layout)
        if buffer is None:
            self.unrecorded += 1
        else:
            self._buffers.append((name, buffer))
        return buffer

    def stop(self, recorded: Recorded) -> None:
        observer.current = None
        with self._lock:
            self._closed = True
            self._platforms, self._arenas = list(self._arenas), {}
        if len(sim := self._sim_activity()):
            recorded.activity["sim"] = sim

    def gather(self, recorded: Recorded, clocks: Clocks) -> None:
        for platform in self._platforms:
            if platform.simulated or platform in clocks:
                self._gather_scopes(recorded, platform, clocks.get(platform, _SAME_CLOCK))
        recorded.notes += losses.scope_notes(recorded.launches, self.options.block_stride)
        if self.unrecorded:
            recorded.notes.append(
                f"{self.unrecorded:,} launches ran without scopes, since the scope buffers were full. "
                "Raise max_bytes, lower records_per_warp, or sample with block_stride or warps."
            )

    def _gather_scopes(self, recorded: Recorded, platform: Platform, clock: ClockMap) -> None:
        found, device = recorded.activity.get(platform.name, Activity()), max(platform.device, 0)
        for name, decoded in self._decoded(platform):
            entry_ns, exit_ns = (clock.to_host_ns(decoded.warps[column]) for column in ("entry_ns", "exit_ns"))
            if name is None and len(entry_ns):
                name = kernel_around(found, device, decoded.warps["blocks"][0], entry_ns.min(), exit_ns.max())
            if len(entry_ns) or decoded.unfinished:
                launch = ScopedLaunch(name or "kernel", platform.name, device, decoded, entry_ns, exit_ns)
                recorded.launches.append(launch)
            elif (note := _NEVER_WRITTEN.format(name or "a kernel")) not in recorded.notes:
                recorded.notes.append(note)

    def _decoded(self, platform: Platform) -> Iterator[tuple[str | None, Decoded]]:
        """Read back the buffers of a platform that has finished, and let go of them."""
        ours = [entry for entry in self._buffers if entry[1].platform is platform]
        self._buffers = [entry for entry in self._buffers if entry[1].platform is not platform]
        raw = np.empty(max((buffer.nbytes for _, buffer in ours), default=0), np.uint8)
        ns_per_cycle = 1e9 / platform.clock_hz
        for name, buffer in ours:
            buffer.read_into(raw)
            yield name, decode(raw, buffer.layout, ns_per_cycle)

    def _sim_activity(self) -> Activity:
        """The kernels that ran on `sim`, and their launches, in the form that CUPTI's records have."""
        labels, rows = {"launch": 0}, []
        for number, (name, thread, launch, called_ns, start_ns, end_ns) in enumerate(list(self._sim), 1):
            config, label = launch.config, labels.setdefault(name, len(labels))
            rows.append((called_ns, end_ns, 0, 0, CALL, 0, 0, number, 0, thread, 0, 0, (0, 0, 0), (0, 0, 0)))
            shape = config.shared_bytes, config.grid, config.block
            rows.append((start_ns, end_ns, label, 0, KERNEL, 0, 0, number, 0, 0, 0, *shape))
        table = np.array(rows, ROW)
        return Activity(table[np.argsort(table["start_ns"], kind="stable")], tuple(labels), self.lost_sim_launches)
