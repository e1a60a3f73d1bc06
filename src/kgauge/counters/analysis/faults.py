"""One pure function for each kind of fault. It gives the evidence, and what a fix would take away."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kgauge.counters.analysis.kernel_model import SATURATED, SECTOR_BYTES, KernelModel, access_bytes
from kgauge.counters.analysis.stalls import GLOBAL, GLOBAL_ATOMICS, LOCAL, SHARED
from kgauge.counters.metrics import units
from kgauge.counters.metrics.overview import DRAM_READ, DRAM_WRITTEN

_MEMORY, _ARITHMETIC = ("l1", "l2", "dram"), ("issue", "fma", "alu", "fp64", "xu", "lsu")
_FLOAT64, _CONVERSIONS = {"DADD", "DMUL", "DFMA", "DSETP", "DMNMX"}, {"F2F", "I2F", "F2I", "FRND", "MUFU"}
# Kernels with these give warps different jobs, and keep work in flight without needing many warps.
_ASYNCHRONOUS = {"USETMAXREG", "UTMALDG", "UBLKCP", "HGMMA", "QGMMA", "IGMMA", "UTCHMMA"}
_ISSUE_STALLS = ("selected", "not_selected", "wait", "math_pipe_throttle", "dispatch_stall", "branch_resolving")
_ONE_ADDRESS_PERCENT = 33  # how busy an L2 slice's atomic unit is when it serves one address without a pause
_TENSOR_GAIN = 8  # TF32 over float32, at peak; 16-bit types have twice that
_LIBRARY_STACK_BYTES = 64  # sinf and printf keep a little there, on paths that seldom run
_FEW_WARPS = 0.3  # of the most that an SM holds


class Suspect(NamedTuple):
    instruction: int | None  # an index; None for a fault of the whole launch
    evidence: str
    removable: float  # the share of the time that a fix would take away, if no unit were in the way
    kept: Mapping[str, float] = {}  # the share of each unit's work that would be left


def _times(actual: float, ideal: float) -> str:
    return f"{actual / (ideal or 1):.1f}".removesuffix(".0") + "×"


def uncoalesced(k: KernelModel) -> Suspect | None:
    accesses = k.indices(GLOBAL | GLOBAL_ATOMICS)

    def excess(index: int) -> int:
        return max(k.code[index].counts.sectors - k.code[index].counts.ideal_sectors, 0)

    if not (wasted := sum(map(excess, accesses))):
        return None
    moved = k.total(lambda c: c.sectors + c.local_sectors)
    needed = 1 - wasted / moved
    dram_bytes = k.counters.get(DRAM_READ, 0) + k.counters.get(DRAM_WRITTEN, 0)
    kept = {"l1": needed, "l2": needed, "dram": min((moved - wasted) * SECTOR_BYTES / max(dram_bytes, 1), 1)}
    kept["l2"] = max(needed, kept["dram"] * k.of_roof.get("dram", 0) / max(k.of_roof.get("l2", 0), 1e-9))
    # A slow store holds up the loads behind it, so the waits of all accesses are shared out by their sectors.
    removable = k.share(accesses, "l2", "dram") * (1 - needed)
    worst = k.worst(accesses, excess)
    line = k.same_line(worst, accesses)
    actual, ideal = k.total(lambda c: c.sectors, line), k.total(lambda c: c.ideal_sectors, line)
    exact = f": {actual:,.0f} for {ideal:,.0f}" * k.recording.counted
    evidence = f"Its accesses to global memory touch {_times(actual, ideal)} the 32-byte sectors that they need{exact}."
    return Suspect(worst, evidence, removable, kept)


def bank_conflicts(k: KernelModel) -> Suspect | None:
    accesses = k.indices(SHARED | {"LDGSTS"})

    def excess(index: int) -> int:
        return max(k.code[index].counts.wavefronts - k.code[index].counts.ideal_wavefronts, 0)

    if not (wasted := sum(map(excess, accesses))):
        return None
    # Shuffles and global accesses go down the same path.
    others = k.total(lambda c: c.executed, k.indices({"SHFL"})) + k.total(lambda c: c.sectors + c.local_sectors) / 4
    waste = wasted / (k.total(lambda c: c.wavefronts) + others)
    worst = k.worst(accesses, excess)
    line = k.same_line(worst, accesses)
    actual, ideal = k.total(lambda c: c.wavefronts, line), k.total(lambda c: c.ideal_wavefronts, line)
    exact = f": {actual:,.0f} for {ideal:,.0f}" * k.recording.counted
    evidence = f"Its accesses to shared memory take {_times(actual, ideal)} the wavefronts that they need{exact}."
    return Suspect(worst, evidence, k.share(k.indices(SHARED), "l1") * waste, {"l1": 1 - waste})


def spills(k: KernelModel) -> Suspect | None:
    accesses, registers = k.indices(LOCAL), k.recording.launch.registers
    evidence = f"Each thread keeps {k.recording.local_bytes or 0:,} bytes in local memory, beside {registers} registers"
    if not k.measured:
        where = k.worst(accesses, lambda _: 1) if accesses else None
        return Suspect(where, f"{evidence}.", 1) if (k.recording.local_bytes or 0) > _LIBRARY_STACK_BYTES else None
    if not (cost := sum(map(k.cost, accesses))):
        return None
    local = k.total(lambda c: c.local_sectors)
    traffic = local / max(local + k.total(lambda c: c.sectors), 1)
    instructions = k.total(lambda c: c.executed, accesses) / max(k.total(lambda c: c.executed), 1)
    removable = max(cost, k.share((), "l2", "dram") * traffic)
    kept = dict.fromkeys((*_MEMORY, "lsu"), 1 - traffic) | {"issue": 1 - instructions}
    evidence += f", and waits for them in {cost:.0%} of the samples."
    return Suspect(k.worst(accesses, k.cost), evidence, removable, kept)


def divergence(k: KernelModel) -> Suspect | None:
    ran = [index for index, each in enumerate(k.code) if each.counts.executed]
    full = k.threads / k.block_warps

    def lanes(index: int) -> float:
        return min(k.code[index].counts.threads / k.code[index].counts.executed, full)

    def waste(index: int) -> float:
        return k.cost(index, _ISSUE_STALLS) * (1 - lanes(index) / full)

    if not (removable := sum(map(waste, ran))):
        return None
    worst = k.worst(ran, lambda index: k.code[index].counts.executed * (full - lanes(index)))
    used = min(k.total(lambda c: c.threads) / k.total(lambda c: c.executed) / full, 1)
    # Warps queue for a busy scheduler wherever they happen to be, so the samples alone would understate it.
    removable = max(removable, k.share((), "issue", "fma", "alu") * (1 - used))
    forks = [index for index in ran if k.code[index].counts.divergent and lanes(index) >= lanes(worst)]
    fork = min(forks, key=lambda index: (lanes(index) == lanes(worst), abs(index - worst)), default=worst)
    where = "A warp's threads part here, and the code that depends on it runs" if forks else "Warps run"
    evidence = f"{where} with {lanes(worst):.0f} of {full:.0f} threads active."
    return Suspect(fork, evidence, removable, dict.fromkeys(_ARITHMETIC, used))


def float64(k: KernelModel) -> Suspect | None:
    arithmetic = k.indices(_FLOAT64)
    conversions = [index for index in k.indices(_CONVERSIONS) if re.search(r"F64|64H", k.code[index].mnemonic)]
    both = arithmetic + conversions
    if not (cost := sum(map(k.cost, both))):
        return None

    def executed(indices: list[int] | None) -> float:
        return k.total(lambda c: c.executed, indices)

    converting = executed(conversions) / max(executed(k.indices(_CONVERSIONS)), 1)
    removable = max(k.share(both, "fp64"), k.share((), "xu") * converting)
    # In float32 the conversions go, and so do the moves that build each 64-bit constant and pair.
    fewer = min((executed(conversions) + executed(arithmetic) / 2) / max(executed(None), 1), 1)
    mixed = (
        f", and converts {executed(conversions) / executed(arithmetic):.1f} times for each operation"
        if executed(conversions) > executed(arithmetic) / 2 > 0
        else ""
    )
    evidence = f"It computes in float64{mixed}. That takes {cost:.0%} of the samples."
    return Suspect(k.worst(both, k.cost), evidence, removable, {"fp64": 0, "xu": 1 - converting, "issue": 1 - fewer})


def atomic_contention(k: KernelModel) -> Suspect | None:
    busiest, mean = k.counters.get(units.BUSIEST_ATOMICS, 0), k.counters.get(units.ATOMICS, 0)
    if (atomics := k.indices(GLOBAL_ATOMICS)) and busiest > 4 * mean:
        load = busiest / _ONE_ADDRESS_PERCENT
        worst = k.worst(atomics, lambda index: k.code[index].counts.executed or k.cost(index))
        share = _times(busiest, mean)
        evidence = f"Its atomics queue for a few addresses: one slice of L2 gets {share} its share of them."
        # Until that slice is saturated, most atomics are over before anything waits for them.
        return Suspect(worst, evidence, 1 if load >= SATURATED else min(load, sum(map(k.cost, atomics))), {"l2": 0})
    if not (shared := k.indices({"ATOMS"})):
        return None
    # Most atomics on shared floats are a loop that tries again after each collision.
    actual, ideal = k.total(lambda c: c.wavefronts, shared), k.total(lambda c: c.ideal_wavefronts, shared)
    worst = k.worst(shared, k.cost)
    tries = k.code[worst].counts.executed / max(k.code[max(worst - 8, 0)].counts.executed, 1)
    if (turns := max(actual / max(ideal, 1), tries if "CAS" in k.code[worst].mnemonic else 1)) < 4:
        return None
    evidence = f"Its atomics on shared memory collide, and take about {turns:.0f} turns each."
    return Suspect(
        worst, evidence, k.share(shared, "l1") * (1 - 1 / turns), dict.fromkeys(("l1", "lsu", "issue"), 1 / turns)
    )


def no_tensor_cores(k: KernelModel) -> Suspect | None:
    if any("MMA" in each.opcode for each in k.code):
        return None
    products = list(_products_of_loads(k))
    runs = [each.counts.executed or each.stalls.get("selected", 0) for each in k.code]
    part = sum(runs[index] for index in products) / max(sum(runs), 1)
    # A matrix-vector product looks the same, but uses each byte once, and so has DRAM for its limit.
    if part < 0.2 or k.of_roof.get("dram", 1) > 0.25:
        return None
    evidence = f"{part:.0%} of its instructions add up products of loaded values, and none uses tensor cores."
    kept = dict.fromkeys((*_ARITHMETIC, "l1"), 1 / _TENSOR_GAIN)
    return Suspect(k.worst(products, runs.__getitem__), evidence, 1 - 1 / _TENSOR_GAIN, kept)


def _products_of_loads(k: KernelModel) -> Iterator[int]:
    """The FMAs whose two factors were loaded, or converted from what was, and which add to something that was not."""
    loaded: set[int] = set()
    for sweep in range(2):  # a loop may load at its end what it multiplies at its start
        for index, each in enumerate(k.code):
            operands = each.operands
            target, *sources = (int(found[1]) if (found := re.match(r"\s*-?R(\d+)", text)) else -1 for text in operands)
            if target < 0:
                continue
            if each.opcode in ("FFMA", "HFMA2") and sweep and len(sources) > 2 and sources[2] not in loaded:
                yield from [index] * (sources[0] != sources[1] and loaded >= set(sources[:2]))
            moves = each.opcode in ("MOV", "PRMT", "HADD2", "F2F", "SHF", "LOP3") or each.mnemonic.startswith(
                ("IMAD.MOV", "IMAD.U32")
            )
            if each.opcode in ("LDS", "LDG", "LD"):
                loaded.update(range(target, target + math.ceil(access_bytes(each) / 4)))
            elif moves and loaded & set(sources):
                loaded.add(target)
            else:
                loaded.discard(target)


def small_grid(k: KernelModel) -> Suspect | None:
    blocks = f"{k.blocks:,} block{'s' * (k.blocks != 1)}"
    resident = k.block_warps * math.ceil(k.blocks / k.sm_count)
    # More blocks would also fill each SM, which helps as far as its warps now wait.
    fuller = min(k.occupancy.blocks_per_sm * k.block_warps / resident, _FEW_WARPS * 2 * k.sm.warps / resident)
    fuller = fuller if k.of_roof and resident < _FEW_WARPS * k.sm.warps and not k.indices(_ASYNCHRONOUS) else 1
    if k.blocks < 0.8 * k.sm_count:
        evidence = f"It has {blocks} for {k.sm_count} SMs, so {k.sm_count - k.blocks} stay idle."
        return Suspect(None, evidence, 1 - k.blocks / k.sm_count / max(fuller, 1))
    if k.waves > 0.5 or fuller <= 1:
        return None
    fit = k.occupancy.blocks_per_sm * k.block_warps
    return Suspect(None, f"Its {blocks} give each SM {resident} warps, where {fit} would fit.", 1 - 1 / fuller)


def tail_wave(k: KernelModel) -> Suspect | None:
    if k.blocks <= k.sm_count:
        return None
    # The last blocks leave SMs empty, or, if warps mostly wait, slots.
    per_sm = k.blocks / k.sm_count
    by_sm, by_slot = per_sm / math.ceil(per_sm), k.waves / math.ceil(k.waves) if k.waves > 1 else 1
    if units.ACTIVE_SMS in k.counters:
        by_sm = max(by_sm, k.counters[units.ACTIVE_SMS] / 100)
        by_slot = max(by_slot, k.counters[units.RESIDENT_WARPS] / max(k.occupancy.percent, 1))
        by_slot += (1 - by_slot) * min(k.floor(), 1)  # the last blocks have the busiest unit to themselves
    else:
        by_slot = 1 if k.occupancy.blocks_per_sm > 1 else by_slot
    at_once = k.sm_count if by_sm <= by_slot else k.sm_count * k.occupancy.blocks_per_sm
    if not (last := k.blocks % at_once):
        return None
    most = k.blocks // at_once + 1
    if by_sm <= by_slot:
        shares = f"{last} of the {k.sm_count} SMs get{'s' * (last == 1)} {most}, and the rest {most - 1}"
        evidence = f"Its {k.blocks:,} blocks do not divide evenly: {shares}."
    else:
        evidence = f"Its {k.blocks:,} blocks run {at_once:,} at a time, so the last of {most} waves has only {last:,}."
    return Suspect(None, evidence, 1 - min(by_sm, by_slot))


def low_occupancy(k: KernelModel) -> Suspect | None:
    most, launch = k.occupancy, k.recording.launch
    if most.percent > 100 * _FEW_WARPS or k.waves <= 1 or k.indices(_ASYNCHRONOUS):
        return None
    limiter = {
        "registers": f"registers ({launch.registers} a thread)",
        "shared memory": f"shared memory ({launch.shared_bytes:,} bytes a block)",
    }.get(most.limit, f"the size of a block ({k.threads} threads)")
    evidence = f"Only {most.blocks_per_sm * k.block_warps} of {k.sm.warps} warps fit on an SM, limited by {limiter}."
    return Suspect(None, evidence, 1 - max(most.percent / (200 * _FEW_WARPS), 1 / k.waves))


def barrier_wait(k: KernelModel) -> Suspect | None:
    def waited(index: int) -> float:
        return k.cost(index, ["barrier"])

    if k.indices(_ASYNCHRONOUS) or (share := sum(map(waited, barriers := k.indices({"BAR"})))) < 0.35:
        return None
    worst = k.worst(barriers, waited)
    here = sum(map(waited, k.same_line(worst, barriers)))
    return Suspect(
        worst, f"Warps wait at this barrier for the slowest of their block in {here:.0%} of the samples.", share
    )


def memory_latency(k: KernelModel) -> Suspect | None:
    def waited(index: int) -> float:
        return k.cost(index, ["long_scoreboard"])

    loads = k.indices({"LDG", "LD", "LDGSTS", "DEPBAR", "TEX", "TLD"})
    # Warps wait for loads at DRAM's roof too, and only its counters tell that apart.
    if k.lacks_dram or k.indices(_ASYNCHRONOUS) or (share := sum(map(waited, loads))) < 0.4:
        return None
    worst = k.worst(loads, waited)
    here, width = sum(map(waited, k.same_line(worst, loads))), access_bytes(k.code[worst])
    narrow = f" It reads {width} byte{'s' * (width > 1)} a thread." * (width < 16 and k.code[worst].opcode == "LDG")
    dram = f", while DRAM is at {k.of_peak['dram']:.0%} of its peak" if k.of_peak else ""
    evidence = f"Warps wait for this load in {here:.0%} of the samples{dram}."
    return Suspect(worst, evidence + narrow, share)
