"""A kernel's time as the rules see it: whose fault each sample is, and how far its busiest unit lets the time fall."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping

from kgauge.counters.analysis import stalls
from kgauge.counters.analysis.occupancy import SmLimits, theoretical_occupancy
from kgauge.counters.metrics import units
from kgauge.counters.metrics.units import UNITS
from kgauge.counters.source.recording import Counts, Instruction, KernelRecording

START_US = 2.5  # what a kernel takes to start, to get its first bytes and to drain, however little it does
SATURATED = 0.8  # of a roof. Above it a unit's queue backs up, and warps wait for it under any name
_FEWEST_SAMPLES = 200
WARP, SECTOR_BYTES = 32, 32
_WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}


class KernelModel:
    def __init__(self, recording: KernelRecording, sm: SmLimits, sm_count: int) -> None:
        self.recording, self.sm, self.sm_count = recording, sm, sm_count
        launch, self.counters = recording.launch, recording.counters
        self.code = recording.instructions if recording.counted else _with_spread_totals(recording)
        self.samples = sum(each.samples for each in self.code)
        self.measured = self.samples >= _FEWEST_SAMPLES
        self.caused = stalls.causes(self.code)
        self.blocks, self.threads = math.prod(launch.grid), math.prod(launch.block)
        self.block_warps = math.ceil(self.threads / WARP)
        self.occupancy = theoretical_occupancy(sm, max(self.threads, 1), launch.registers, launch.shared_bytes)
        self.waves = self.blocks / (sm_count * max(self.occupancy.blocks_per_sm, 1))
        self.start_share = START_US / max(launch.duration_us, START_US)
        self.of_peak = {key: self.counters[u.metric] / 100 for key, u in UNITS.items() if u.metric in self.counters}
        self.of_roof = {key: share / UNITS[key].roof for key, share in self.of_peak.items()}
        self.lacks_dram = bool(self.of_peak) and "dram" not in self.of_peak  # as chips on the system's memory do

    def floor(self, kept: Mapping[str, float] | None = None) -> float:
        """The share of the time that would be left if each unit had the share `kept` of its work and never waited."""
        busiest = max((share * (kept or {}).get(key, 1) for key, share in self.of_roof.items()), default=0)
        return busiest + self.start_share

    def indices(self, opcodes: Collection[str]) -> list[int]:
        return [index for index, each in enumerate(self.code) if each.opcode in opcodes]

    def total(self, count: Callable[[Counts], float], indices: Collection[int] | None = None) -> float:
        return sum(count(self.code[index].counts) for index in (range(len(self.code)) if indices is None else indices))

    def cost(self, index: int, reasons: Collection[str] | None = None) -> float:
        """The share of all samples that an instruction causes."""
        caused = self.caused[index]
        return sum(caused.get(reason, 0) for reason in (caused if reasons is None else reasons)) / max(self.samples, 1)

    def share(self, indices: Collection[int], *busy: str) -> float:
        """The share of the time that these instructions take, given that they are the work of the units `busy`."""
        busiest = max((self.of_roof.get(key, 0) for key in busy), default=0)
        return 1 if busiest >= SATURATED else max(busiest, sum(map(self.cost, indices)))

    def worst(self, indices: Collection[int], score: Callable[[int], float]) -> int:
        """The highest-scoring instruction of the highest-scoring line."""
        lines: dict[object, float] = {}
        for index in indices:
            lines[self._line(index)] = lines.get(self._line(index), 0) + score(index)
        return max(indices, key=lambda index: (lines[self._line(index)], score(index)))

    def same_line(self, index: int, indices: Collection[int]) -> list[int]:
        return [other for other in indices if self._line(other) == self._line(index)]

    def _line(self, index: int) -> object:
        each = self.code[index]
        return index if each.line is None else (each.file, each.line)


def access_bytes(each: Instruction) -> int:
    """What a load or a store moves for one thread."""
    return next((_WIDTHS[part] for part in each.mnemonic.split(".") if part in _WIDTHS), 4)


def _with_spread_totals(recording: KernelRecording) -> tuple[Instruction, ...]:
    """In place of counts by instruction: the kernel's totals, spread by how often each was seen to issue."""
    code, counters = recording.instructions, recording.counters
    issued = sum(each.stalls.get("selected", 0) for each in code)
    if not issued or not (executed := counters.get(units.EXECUTED)):
        return code
    lanes = min(counters.get(units.THREADS_EXECUTED, math.inf) / executed, WARP)
    # One that was sampled at all has issued, though perhaps never when a sample was taken.
    runs = [executed * (each.stalls.get("selected") or bool(each.stalls) / 2) / issued for each in code]
    warps = math.prod(recording.launch.grid) * math.ceil(math.prod(recording.launch.block) / WARP)
    runs = [run and max(run, warps) for run in runs]
    ideal = [run * max(lanes * access_bytes(each) / SECTOR_BYTES, 1) for run, each in zip(runs, code, strict=True)]

    def scale(opcodes: Collection[str], total: float) -> float:
        expected = sum(count for count, each in zip(ideal, code, strict=True) if each.opcode in opcodes)
        return total / expected if expected else 0

    loads = scale({"LDG", "LDGSTS", "LD"}, counters.get(units.LOADED_SECTORS, 0))
    stores = scale({"STG", "ST"}, counters.get(units.STORED_SECTORS, 0))
    all_wavefronts = scale(stalls.SHARED, counters.get(units.WAVEFRONTS, 0))
    conflicts = scale(stalls.SHARED, counters.get(units.CONFLICTS, 0))

    def counts(each: Instruction, run: float, fewest: float) -> Counts:
        found = Counts(round(run), round(run * lanes))
        if each.opcode in stalls.GLOBAL:
            excess = stores if each.opcode.startswith("ST") else loads
            # So rough a count shows only a gross excess.
            return found._replace(
                sectors=round(fewest * excess), ideal_sectors=round(fewest * (excess if excess < 3 else 1))
            )
        if each.opcode in stalls.SHARED:
            needed = max(all_wavefronts - conflicts, 0)
            return found._replace(wavefronts=round(fewest * all_wavefronts), ideal_wavefronts=round(fewest * needed))
        return found._replace(local_sectors=round(fewest)) if each.opcode in stalls.LOCAL else found

    return tuple(dataclasses.replace(row[0], counts=counts(*row)) for row in zip(code, runs, ideal, strict=True))
