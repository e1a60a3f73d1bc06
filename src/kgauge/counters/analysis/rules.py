"""The table of findings, and how a suspect becomes one. docs/profile.md states these rules."""

from collections.abc import Callable
from typing import NamedTuple

from kgauge.counters.analysis import faults
from kgauge.counters.analysis.faults import Suspect
from kgauge.counters.analysis.kernel_model import KernelModel

WORTH_FIXING = 1.2  # the smallest speed-up that is reported
_WORTH_A_SYMPTOM = 1.35  # a wait can seldom be hidden in full
_EXPLAINS = 0.5  # a cause hides a symptom if it promises this much of the symptom's saving

WASTE, IDLE, SYMPTOM = "wasted work", "idle SMs", "latency"


class Rule(NamedTuple):
    find: Callable[[KernelModel], Suspect | None]
    kind: str
    advice: str
    unmeasured: bool = False  # whether the compiled kernel and its launch are evidence enough

    @property
    def code(self) -> str:
        return self.find.__name__


# Where two promise the same, the earlier is the likelier cause.
RULES = (
    Rule(faults.spills, WASTE, unmeasured=True, advice=(
        "Hold less in each thread (a smaller tile, more warps), raise a limit on registers, or index local arrays "
        "only with constants.")),
    Rule(faults.atomic_contention, WASTE, advice=(
        "Add up within the warp or the block first, and issue one atomic for each; or keep several partial sums.")),
    Rule(faults.uncoalesced, WASTE, advice=(
        "Let neighbouring threads touch neighbouring addresses: swap the indices, widen the tile along the "
        "contiguous axis, or go through shared memory.")),
    Rule(faults.bank_conflicts, WASTE, advice=(
        "Pad each row of the shared array by one element, or swizzle its index, so that a warp's threads fall into "
        "different banks.")),
    Rule(faults.float64, WASTE, advice=(
        "If float32 is enough, write 0.5f for 0.5 and expf for exp, and look for a double argument or cast.")),
    Rule(faults.no_tensor_cores, WASTE, advice=(
        "If TF32 or 16-bit inputs are exact enough, use cuBLAS, wmma, or tl.dot without input_precision=\"ieee\".")),
    Rule(faults.divergence, WASTE, advice=(
        "Give each warp elements that take the same path, or share a lone thread's work out over its warp.")),
    Rule(faults.tail_wave, IDLE, unmeasured=True, advice=(
        "Use smaller blocks, or a grid that is a multiple of the number of SMs with a loop inside.")),
    Rule(faults.small_grid, IDLE, unmeasured=True, advice=(
        "Launch more blocks with less work each, such as by splitting the longest loop among them.")),
    Rule(faults.low_occupancy, SYMPTOM, advice=(
        "Use less of what limits it (fewer stages, a smaller tile, __launch_bounds__), or more warps in a block.")),
    Rule(faults.barrier_wait, SYMPTOM, advice=(
        "Spread the work before the barrier over all warps, or use smaller blocks, so that others run meanwhile.")),
    Rule(faults.memory_latency, SYMPTOM, advice=(
        "Keep more bytes in flight: load 16 bytes a thread, or issue several loads before using the first.")),
)  # fmt: skip
RULE_OF = {rule.code: rule for rule in RULES}


class Diagnosis(NamedTuple):
    rule: Rule
    suspect: Suspect
    speedup: float | None  # None without samples


def diagnose(k: KernelModel) -> list[Diagnosis]:
    """The largest gain first."""
    found: list[Diagnosis] = []
    for rule in RULES:
        if not (k.measured or rule.unmeasured) or (rule.kind == SYMPTOM and not k.of_roof):
            continue  # without counters, a kernel at its roof would look as if it only waited
        if (suspect := rule.find(k)) is None:
            continue
        timed = k.recording.duration_us is not None
        speedup = 1 / max(1 - suspect.removable, k.floor(suspect.kept) if timed else 0, 1e-3)
        if speedup < (_WORTH_A_SYMPTOM if rule.kind == SYMPTOM else WORTH_FIXING):
            continue
        if rule.kind == SYMPTOM and any(1 - 1 / (d.speedup or 1) >= _EXPLAINS * (1 - 1 / speedup) for d in found):
            continue
        found.append(Diagnosis(rule, suspect, float(f"{speedup:.2g}") if k.measured else None))
    return sorted(found, key=lambda each: -(each.speedup or 0))
