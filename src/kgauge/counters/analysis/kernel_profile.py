"""From a kernel's recording to its lines, its findings and one sentence on how it stands."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from kgauge.counters.analysis.kernel_model import START_US, KernelModel
from kgauge.counters.analysis.occupancy import SmLimits
from kgauge.counters.analysis.profiles import Finding, KernelProfile, ProfiledInstruction, ProfiledLine
from kgauge.counters.analysis.rules import WASTE, WORTH_FIXING, Diagnosis, diagnose
from kgauge.counters.analysis.stalls import plain_shares
from kgauge.counters.metrics.units import UNITS
from kgauge.counters.source.recording import Instruction, KernelRecording

_TRANSACTIONS = ("sectors", "ideal_sectors", "wavefronts", "ideal_wavefronts", "local_sectors")
_NO_COUNTERS = (
    "It has no counters of its own, since a graph is counted as a whole. So only spills, float64, tail_wave and "
    "small_grid were looked for, and their estimates may be high."
)
_NEED_COUNTS = ("uncoalesced", "bank_conflicts", "divergence")
_NO_DRAM = "This chip has no DRAM counters. If memory is at its roof, the estimates are too high."
_FROM_TOTALS = "Its findings rest on the kernel's totals, and may name a neighbouring line."


def analysed(recording: KernelRecording, sm: SmLimits, sm_count: int) -> KernelProfile:
    k, launch = KernelModel(recording, sm, sm_count), recording.launch
    diagnoses = diagnose(k)
    at_roof = not diagnoses and _is_at_roof(k)
    notes = [*recording.notes, *[_NO_DRAM] * k.lacks_dram]
    if k.measured and not k.of_roof:
        notes.append(_NO_COUNTERS)
    elif not recording.counted and any(each.rule.code in _NEED_COUNTS for each in diagnoses):
        notes.append(_FROM_TOTALS)
    return KernelProfile(
        name=launch.name,
        duration_us=recording.duration_us,
        launches=recording.launches,
        summary=_summary(k, diagnoses, at_roof),
        at_roof=at_roof,
        findings=tuple(_finding(k, diagnosis) for diagnosis in diagnoses),
        lines=_lines(k),
        stalls=plain_shares(sum((Counter(each.stalls) for each in k.code), Counter())),
        utilization={UNITS[key].name: share for key, share in sorted(k.of_peak.items(), key=lambda pair: -pair[1])},
        grid=launch.grid,
        block=launch.block,
        registers=launch.registers,
        shared_bytes=launch.shared_bytes,
        local_bytes=recording.local_bytes,
        occupancy=k.occupancy.percent / 100,
        occupancy_limit=k.occupancy.limit,
        waves=k.waves,
        samples=k.samples,
        source=recording.texts,
        notes=tuple(notes),
    )


def _is_at_roof(k: KernelModel) -> bool:
    # A busy unit is good news only if its work could be checked for waste.
    if not (k.measured and k.of_roof and k.code[0].text and k.total(lambda counts: counts.executed)):
        return False
    # L2 reads busy under narrow requests too, which a wider load would put right.
    busiest = max(share for key, share in k.of_roof.items() if key != "l2" or share > 0.95 or len(k.of_roof) == 1)
    return busiest > 0.6 and busiest + k.start_share >= 1 / WORTH_FIXING


def _summary(k: KernelModel, diagnoses: Sequence[Diagnosis], at_roof: bool) -> str:
    if k.recording.duration_us is not None and k.recording.launch.duration_us < 2 * START_US and not diagnoses:
        return "Little longer than an empty kernel: only fusing it with its neighbours would help."
    if not k.of_roof:
        return ""
    key = max(k.of_roof, key=k.of_roof.__getitem__)
    # L2 carries all that DRAM does, and reads about as high when DRAM is the limit.
    key = "dram" if key == "l2" and k.of_roof.get("dram", 0) > 0.85 * k.of_roof[key] else key
    busiest = f"{UNITS[key].name}, at {k.of_peak[key]:.0%} of peak"
    if at_roof:
        cure = "moving fewer bytes" if key in ("dram", "l2") else "giving that unit less to do"
        return f"At its roof. The limit is {busiest}, so only {cure} would help."
    wasted = max((1 - each.suspect.kept.get(key, 1) for each in diagnoses if each.rule.kind == WASTE), default=0)
    if wasted > 0.3 and k.of_roof[key] > 0.5:
        part = f"{wasted:.0%}" if wasted < 0.95 else "nearly all"
        return f"The busiest unit is {busiest}, but {part} of that is wasted."
    clean = "" if diagnoses else f" No known fault would give {WORTH_FIXING}× or more."
    return f"The busiest unit is {busiest}.{clean}"


def _text(recording: KernelRecording, each: Instruction) -> str:
    if each.file is None or each.line is None:
        return f"{each.offset:#06x} {each.text}".rstrip()
    return recording.texts.get(each.file, {}).get(each.line, "").strip()


def _finding(k: KernelModel, diagnosis: Diagnosis) -> Finding:
    index = diagnosis.suspect.instruction
    # A fault of the launch is shown at the kernel's heading, which its first instruction comes from.
    each = k.code[index or 0] if k.code and (index is not None or k.code[0].line) else None
    place = (each.file, each.line, _text(k.recording, each)) if each else (None, None, "")
    return Finding(diagnosis.rule.code, diagnosis.suspect.evidence, *place, diagnosis.speedup, diagnosis.rule.advice)


def _lines(k: KernelModel) -> tuple[ProfiledLine, ...]:
    members = defaultdict(list)
    for index, each in enumerate(k.code if k.samples else ()):
        if each.samples or each.counts.executed or k.cost(index):
            members[(each.file, each.line) if each.line else index].append(index)
    return tuple(sorted((_line(k, indices) for indices in members.values()), key=lambda line: -line.time_share))


def _line(k: KernelModel, indices: Sequence[int]) -> ProfiledLine:
    code, counted = [k.code[index] for index in indices], k.recording.counted
    instructions = tuple(
        ProfiledInstruction(
            each.offset,
            each.text,
            each.samples / k.samples,
            plain_shares(each.stalls),
            each.counts.executed if counted else None,
        )
        for each in code
    )
    return ProfiledLine(
        file=code[0].file,
        line=code[0].line,
        text=_text(k.recording, code[0]),
        time_share=sum(each.samples for each in code) / k.samples,
        caused_share=sum(map(k.cost, indices)),
        stalls=plain_shares(sum((Counter(each.stalls) for each in code), Counter())),
        instructions=instructions,
        **{name: sum(getattr(each.counts, name) for each in code) if counted else None for name in _TRANSACTIONS},
    )
