"""What `profile` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import overload

from kgauge.cupti.kernel_names import short_name
from kgauge.display.markup import as_html
from kgauge.display.table import Parts, Table, clipped
from kgauge.display.text import as_text
from kgauge.runtime.platform import Dim3

_MOST_KERNELS, _MOST_LINES = 5, 8
_SMALLEST_KERNEL, _SMALLEST_LINE = 0.02, 0.01


def _place(file: str | None, line: int | None) -> str:
    return f"{PurePath(file).name}:{line}" if file else ""


def stalls_text(stalls: Mapping[str, float]) -> str:
    """The main reason, and the next if it comes close."""
    first = list(stalls.items())[:2]
    return ", ".join(f"{reason} {share:.0%}" for reason, share in first if share >= first[0][1] / 2)


@dataclass(frozen=True)
class Finding:
    code: str  # such as "uncoalesced"
    message: str  # the evidence
    file: str | None  # None without line information
    line: int | None
    text: str  # of that line, or of the instruction
    speedup: float | None  # an estimate, for the whole kernel; None if it could not be sampled
    advice: str

    @property
    def _heading(self) -> str:
        gain = f" (a fix may give {self.speedup:g}×)" if self.speedup else ""
        return f"{self.code}{f' at {_place(self.file, self.line)}' if self.file else ''}{gain}"


@dataclass(frozen=True)
class ProfiledInstruction:
    offset: int
    text: str
    time_share: float
    stalls: dict[str, float]
    executed: int | None  # by how many warps, in one launch


@dataclass(frozen=True)
class ProfiledLine:
    """A line of source; or, without line information, one instruction."""

    file: str | None
    line: int | None
    text: str
    time_share: float  # of the kernel's samples, those taken at this line
    caused_share: float  # the same, with each wait moved to the load, store or barrier that it is for
    stalls: dict[str, float]  # of this line's samples, by reason
    instructions: tuple[ProfiledInstruction, ...] = field(repr=False)
    # In one launch. None if instructions were not counted.
    sectors: int | None = None
    ideal_sectors: int | None = None
    wavefronts: int | None = None
    ideal_wavefronts: int | None = None
    local_sectors: int | None = None

    @property
    def _waits(self) -> str:
        return stalls_text(self.stalls) if self.time_share >= _SMALLEST_LINE / 2 else ""

    @property
    def _transactions(self) -> str:
        kinds = {"sectors": (self.sectors, self.ideal_sectors), "wavefronts": (self.wavefronts, self.ideal_wavefronts)}
        parts = [
            f"{actual:,} {kind} ({f'{actual / ideal:.1f}× ' * (actual > 1.05 * ideal)}ideal)"
            for kind, (actual, ideal) in kinds.items()
            if actual and ideal
        ]
        return ", ".join([*parts, f"{self.local_sectors:,} local sectors"] if self.local_sectors else parts)


@dataclass(frozen=True, repr=False)
class KernelProfile:
    """The launches of one kernel that have the same shape."""

    name: str
    duration_us: float | None  # of all its launches, in a call without the profiler; None on sim
    launches: int
    summary: str
    at_roof: bool
    findings: tuple[Finding, ...]  # the largest gain first
    lines: tuple[ProfiledLine, ...]  # the hottest first
    stalls: dict[str, float]
    utilization: dict[str, float]  # each unit's share of its peak
    grid: Dim3
    block: Dim3
    registers: int
    shared_bytes: int
    local_bytes: int | None  # for each thread: spills, and arrays that are indexed at run time
    occupancy: float  # the most that fits
    occupancy_limit: str
    waves: float
    samples: int
    source: dict[str, dict[int, str]]  # the text of its lines and their neighbours, by file and line
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<KernelProfile {short_name(self.name)}: {[finding.code for finding in self.findings]}>"

    def __str__(self) -> str:
        return as_text(self._parts())

    def _repr_html_(self) -> str:
        return as_html(self._parts())

    def _parts(self) -> Parts:
        launches = f" in {self.launches:,} launches" * (self.launches > 1)
        time = "" if self.duration_us is None else f": {self.duration_us:,.1f} µs"
        yield f"{short_name(self.name, 100)}{time}{launches}"
        yield self._facts
        yield from filter(None, [self.summary])
        for number, finding in enumerate(self.findings, 1):
            yield f"{number}. {finding._heading}" + f": {clipped(finding.text, 80)}" * bool(finding.text)
            yield f"   {finding.message}"
            yield f"   {finding.advice}"
        if shown := self._notable_lines():
            rows = [
                (
                    *(_place(line.file, line.line), f"{line.time_share:.0%}", f"{line.caused_share:.0%}"),
                    *(clipped(line.text, 60), line._waits, line._transactions),
                )
                for line in shown
            ]
            yield Table(("line", "time", "causes", "source", "waiting for", "transactions"), rows, (1, 2))
        yield from self.notes

    @property
    def _facts(self) -> str:
        grid, block = (
            "×".join(map(str, each)).removesuffix("×1").removesuffix("×1") for each in (self.grid, self.block)
        )
        limit = f" (limited by {self.occupancy_limit})" * (self.occupancy < 1)
        facts = [f"grid {grid}", f"block {block}", f"{self.registers} registers"]
        facts += [
            f"{n:,} bytes {kind}" for kind, n in (("shared", self.shared_bytes), ("local", self.local_bytes)) if n
        ]
        return ", ".join(
            [
                *facts,
                f"occupancy up to {self.occupancy:.0%}{limit}",
                f"{self.waves:,.2f} waves" if self.waves >= 0.01 else "under 0.01 waves",
            ]
        )

    def _notable_lines(self) -> list[ProfiledLine]:
        """In the order of the source."""

        def weight(line: ProfiledLine) -> float:
            return max(line.time_share, line.caused_share)

        heaviest = sorted(self.lines, key=weight, reverse=True)[:_MOST_LINES]
        shown = [line for line in heaviest if weight(line) >= _SMALLEST_LINE]
        return sorted(shown, key=lambda line: (line.file or "", line.line or line.instructions[0].offset))


@dataclass(frozen=True)
class Profile(Sequence[KernelProfile]):
    """The kernels of one call, in the order of their first launches."""

    kernels: tuple[KernelProfile, ...]
    device: str
    cache: str
    notes: tuple[str, ...] = ()

    @overload
    def __getitem__(self, index: int) -> KernelProfile: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[KernelProfile]: ...
    def __getitem__(self, index: int | slice) -> KernelProfile | Sequence[KernelProfile]:
        return self.kernels[index]

    def __len__(self) -> int:
        return len(self.kernels)

    def __str__(self) -> str:
        return as_text(self._parts())

    def _repr_html_(self) -> str:
        return as_html(part for part in self._parts() if part)

    def _main_kernels(self) -> list[KernelProfile]:
        """The longest first, without those that hardly matter."""
        total_us = sum(kernel.duration_us or 0 for kernel in self)
        longest = sorted(self, key=lambda kernel: -(kernel.duration_us or 0))[:_MOST_KERNELS]
        return [kernel for kernel in longest if (kernel.duration_us or 0) >= _SMALLEST_KERNEL * total_us]

    def _parts(self) -> Parts:
        timed = any(kernel.duration_us is not None for kernel in self)
        yield f"Profile on {self.device}" + f", {self.cache} L2" * timed
        yield from self.notes
        shown = self._main_kernels()
        for kernel in shown:
            yield ""
            yield from kernel._parts()
        if hidden := len(self) - len(shown):
            rest_us = sum(kernel.duration_us or 0 for kernel in self) - sum(kernel.duration_us or 0 for kernel in shown)
            yield ""
            yield f"Not shown: {hidden:,} more kernel{'s' * (hidden > 1)}" + f", {rest_us:,.1f} µs in all" * timed + "."
