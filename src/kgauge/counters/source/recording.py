"""All that was found out about one kernel, as plain data. Lines and findings are pure functions of it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kgauge.counters.launches import Work


class Counts(NamedTuple):
    """What an instruction did in one launch, over all warps."""

    executed: int = 0
    threads: int = 0  # active ones
    sectors: int = 0  # of 32 bytes, in global memory
    ideal_sectors: int = 0
    wavefronts: int = 0  # passes through shared memory's banks
    ideal_wavefronts: int = 0
    local_sectors: int = 0
    divergent: int = 0  # jumps on which a warp's threads parted


SASS_METRICS = tuple(
    f"smsp__sass_{name}"
    for name in (
        *("inst_executed", "thread_inst_executed", "sectors_mem_global", "sectors_mem_global_ideal"),
        *("l1tex_pipe_lsu_wavefronts_mem_shared", "l1tex_pipe_lsu_wavefronts_mem_shared_ideal"),
        *("sectors_mem_local", "branch_targets_threads_divergent"),
    )
)
"""In the order of Counts' fields."""


@dataclass(frozen=True)
class Instruction:
    offset: int
    text: str = ""
    file: str | None = None
    line: int | None = None
    target: int | None = None  # the offset that it jumps to
    sets: int = 0  # a bit for each scoreboard that it holds until it is done
    waits: int = 0  # and for each that it waits for
    stalls: dict[str, int] = field(default_factory=dict)  # samples, by CUPTI's name for the reason
    counts: Counts = field(default_factory=Counts)

    @property
    def samples(self) -> int:
        return sum(self.stalls.values())

    @property
    def mnemonic(self) -> str:
        """With its modifiers, such as "LDG.E.128"."""
        return next((word for word in self.text.split(maxsplit=2) if not word.startswith("@")), "")

    @property
    def operands(self) -> list[str]:
        return self.text[self.text.find(self.mnemonic) + len(self.mnemonic) :].split(",")

    @property
    def opcode(self) -> str:
        return self.mnemonic.partition(".")[0]


@dataclass(frozen=True)
class KernelRecording:
    """The launches of one kernel that have the same shape."""

    launch: Work  # the first
    launches: int = 1
    duration_us: float | None = None  # of all of them; None on sim
    local_bytes: int | None = None  # for each thread
    instructions: tuple[Instruction, ...] = ()
    texts: dict[str, dict[int, str]] = field(default_factory=dict)  # by file, then by line
    counters: dict[str, float] = field(default_factory=dict)  # of the first launch, as are the counts
    counted: bool = False  # whether the instructions have counts
    notes: tuple[str, ...] = ()  # what is missing, and why
