"""What a call's compiled kernels alone show: on sim, and on a GPU that may not be profiled."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence

from kgauge.counters.launches import Work
from kgauge.counters.replay import Replay
from kgauge.counters.source import elf, lines
from kgauge.counters.source.disassembly import disassemble
from kgauge.counters.source.machine_code import with_code
from kgauge.counters.source.recording import KernelRecording
from kgauge.cupti import capture
from kgauge.cupti.activity_rows import demangle
from kgauge.errors import KgaugeError
from kgauge.runtime import observer
from kgauge.runtime.compile.cubin import compile_cubin
from kgauge.runtime.cuda.platform import CudaPlatform


class _Listener:
    def __init__(self) -> None:
        self.launches: list[observer.Launch] = []
        self.before = observer.current

    def launch(self, launch: observer.Launch) -> None:
        self.launches.append(launch)
        if self.before is None:
            launch.run()
        else:
            self.before.launch(launch)


@contextlib.contextmanager
def _own_launches() -> Iterator[list[observer.Launch]]:
    observer.current = listener = _Listener()
    try:
        yield listener.launches
    finally:
        observer.current = listener.before


def record_own(replay: Replay) -> list[KernelRecording]:
    """The `Kernel`s and fused functions of a call, as NVRTC compiles them for its platform."""
    alike = defaultdict(list)
    for launch in replay.run(_own_launches()):
        alike[launch.program, launch.config].append(launch)
    return [dataclasses.replace(_compiled(first), launches=1 + len(rest)) for first, *rest in alike.values()]


def _compiled(launch: observer.Launch) -> KernelRecording:
    program, config = launch.program, launch.config
    recording = KernelRecording(Work(program.name, "kernel", 0.0, config.grid, config.block, 0, config.shared_bytes))
    try:
        cubin, notes = compile_cubin(program, program.arch or launch.platform.info.arch)
        compiled = elf.read_function(cubin, notes["symbol"])
        assert compiled
        name, shared_bytes = demangle(notes["symbol"]), config.shared_bytes + compiled.shared_bytes
        work = recording.launch._replace(name=name, registers=compiled.registers, shared_bytes=shared_bytes)
        recording = KernelRecording(work, local_bytes=compiled.local_bytes)
        code = disassemble(cubin, compiled)
    except KgaugeError as error:
        return dataclasses.replace(recording, notes=(f"It has no lines and no machine code. {error}",))
    return with_code(recording, code, lines.origin(cubin, notes["symbol"], code), {}, {})


def record_all(platform: CudaPlatform, replay: Replay, work: Sequence[Work]) -> list[KernelRecording]:
    """Every kernel in `work`, with its time. Activity records and launch callbacks need no permission."""
    own = {(each.launch.name, each.launch.grid, each.launch.block): each for each in record_own(replay)}
    with platform.context.active(), capture.afresh():
        seen = replay.run(capture.launches(int(platform.context.handle)))
    local_bytes = defaultdict(set)
    for launch in seen:
        local_bytes[demangle(launch.symbol)].add(launch.local_bytes)
    alike = defaultdict(list)
    for item in work:
        if item.kind == "kernel":
            alike[item.shape].append(item)
    found = []
    for shape, members in alike.items():
        sizes = local_bytes[shape.name]
        foreign = KernelRecording(shape, local_bytes=min(sizes) if len(sizes) == 1 else None)
        known, duration_us = (
            own.get((shape.name, shape.grid, shape.block), foreign),
            sum(m.duration_us for m in members),
        )
        found.append(dataclasses.replace(known, launch=members[0], launches=len(members), duration_us=duration_us))
    return found
