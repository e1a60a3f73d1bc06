"""Why warps wait, in plain words, and which instruction they wait for."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from kgauge.counters.source.recording import Instruction

GLOBAL = frozenset({"LDG", "STG", "LD", "ST", "LDGSTS"})
GLOBAL_ATOMICS = frozenset({"ATOM", "ATOMG", "RED", "REDG"})
LOCAL = frozenset({"LDL", "STL"})
SHARED = frozenset({"LDS", "STS", "LDSM", "STSM"})
_FAR = GLOBAL | GLOBAL_ATOMICS | LOCAL | {"TEX", "TLD", "SYNCS", "LDGDEPBAR"}
_WRITES = frozenset({"STG", "ST", "STL", "RED", "REDG"})
_ENDS = frozenset({"BRA", "EXIT", "RET", "BRX"})
_FARTHEST, _DEFERRED = 2000, 100  # instructions, between one that waits and the one that it waits for

REASONS = {
    "selected": ("issuing", "The warp issued this instruction."),
    "not_selected": ("other warps' turn", "The warp was ready, and its scheduler picked another."),
    "wait": ("previous instruction", "A result from a few cycles before was not ready."),
    "long_scoreboard": ("global memory", "A load from global or local memory had not arrived."),
    "short_scoreboard": ("shared memory or special math", "A shared load, shuffle, conversion or exp was under way."),
    "lg_throttle": ("global memory queue", "The queue for global and local accesses was full."),
    "mio_throttle": ("shared memory or special math queue", "The queue for these instructions was full."),
    "math_pipe_throttle": ("busy math unit", "The unit that this instruction needs was taken."),
    "drain": ("stores finishing", "The warp had ended, and its writes had not."),
    "barrier": ("barrier", "Other warps of the block had not reached the barrier."),
    "membar": ("memory fence", "Earlier accesses had not become visible."),
    "warpgroup_arrive": ("tensor cores", "An asynchronous matrix product had not finished."),
    "gmma": ("tensor cores", "An asynchronous matrix product had not finished."),
    "branch_resolving": ("branch", "The target of a jump was being worked out."),
    "no_instructions": ("instruction fetch", "The next instruction was not in the cache."),
    "imc_miss": ("constant memory", "A parameter or a constant was not in the cache."),
    "tex_throttle": ("texture queue", "The queue for textures, and on some cards float64, was full."),
    "dispatch_stall": ("dispatch", "The register file or another shared path was taken."),
    "sleeping": ("sleeping", "The warp slept or yielded."),
}
"""By CUPTI's name: kgauge's, and its meaning."""


def plain_shares(stalls: Mapping[str, float]) -> dict[str, float]:
    """The largest first. They add up to 1."""
    named: dict[str, float] = defaultdict(float)
    for reason, samples in stalls.items():
        named[REASONS[reason][0] if reason in REASONS else reason.replace("_", " ")] += samples
    total = sum(named.values())
    return {name: named[name] / total for name in sorted(named, key=lambda name: -named[name]) if named[name]}


def causes(code: Sequence[Instruction]) -> list[dict[str, float]]:
    """For each instruction, the samples that it is the cause of, by reason.

    A warp is sampled where it waits: at the first use of a load, after a barrier, at its exit.
    """
    caused: list[dict[str, float]] = [defaultdict(float) for _ in code]
    before = _predecessors(code)
    writes = [index for index, each in enumerate(code) if each.opcode in _WRITES]
    for index, each in enumerate(code):
        for reason, samples in each.stalls.items():
            culprits: list[int] = []
            if reason in ("long_scoreboard", "short_scoreboard"):
                far = reason == "long_scoreboard"
                culprits = [at for at in _holders(code, before, index) if (code[at].opcode in _FAR) == far]
            elif reason == "barrier":
                culprits = _last_barriers(code, before, index)
            elif reason == "drain":
                culprits = writes
            weights = {at: weight for at in culprits if (weight := _weight(code[at]))}
            weights = weights or dict.fromkeys(culprits or [index], 1)
            total = sum(weights.values())
            for at, weight in weights.items():
                caused[at][reason] += samples * weight / total
    return caused


def _weight(each: Instruction) -> int:
    counts = each.counts
    return counts.sectors + counts.local_sectors + counts.wavefronts or counts.executed


def _predecessors(code: Sequence[Instruction]) -> list[list[int]]:
    index_of = {each.offset: index for index, each in enumerate(code)}
    before: list[list[int]] = [[] for _ in code]
    for index, each in enumerate(code):
        if each.target in index_of:
            before[index_of[each.target]].append(index)
        always_leaves = each.opcode in _ENDS and not each.text.startswith("@") and "," not in each.text
        if index + 1 < len(code) and not always_leaves:
            before[index + 1].append(index)
    return before


def _last_barriers(code: Sequence[Instruction], before: Sequence[Sequence[int]], waiting: int) -> list[int]:
    """A warp runs on past a barrier, up to the first instruction that needs it to have held."""
    nearest = [waiting]
    for _ in range(_DEFERRED):
        nearest = sorted({earlier for at in nearest for earlier in before[at]})
        if barriers := [at for at in nearest if code[at].opcode == "BAR"]:
            return barriers
    return []


def _holders(code: Sequence[Instruction], before: Sequence[Sequence[int]], waiting: int) -> Iterator[int]:
    """The instructions that may still hold a scoreboard for which that one waits."""
    searched: Counter[int] = Counter()
    pending = [(at, code[waiting].waits) for at in before[waiting]]
    found = set()
    while pending and len(searched) < _FARTHEST:
        at, scoreboards = pending.pop()
        if not (scoreboards := scoreboards & ~searched[at]):
            continue
        searched[at] |= scoreboards
        if code[at].sets & scoreboards and at not in found:
            found.add(at)
            yield at
        # Whatever held a scoreboard before an earlier wait for it has let go.
        pending += [(earlier, scoreboards & ~code[at].waits) for earlier in before[at]]
