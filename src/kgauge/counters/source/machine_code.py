"""Joins a kernel's machine code, its lines, its samples and its counts."""

import dataclasses
from collections.abc import Mapping

from kgauge.counters.source import lines
from kgauge.counters.source.disassembly import Disassembled, Place
from kgauge.counters.source.recording import Counts, Instruction, KernelRecording

_NO_LINES = (
    "It has no line information, so it is shown by instruction. If it is yours, compile it with -lineinfo, "
    "or unset TRITON_DISABLE_LINE_INFO."
)


def with_code(
    recording: KernelRecording,
    code: list[Disassembled],
    origin: lines.Origin,
    stalls: Mapping[int, Mapping[str, int]],
    counts: Mapping[int, Counts],
) -> KernelRecording:
    """`stalls` and `counts` are by offset."""
    weights = {at: each.executed for at, each in counts.items()} or {at: sum(s.values()) for at, s in stalls.items()}
    places = lines.user_places(code, origin, weights)

    def joined(each: Disassembled, place: Place | None) -> Instruction:
        file, line = place or (None, None)
        measured = dict(stalls.get(each.offset, {})), counts.get(each.offset, Counts())
        return Instruction(each.offset, each.text, file, line, each.target, each.sets, each.waits, *measured)

    instructions = tuple(map(joined, code, places))
    known = set(filter(None, places))
    notes = (*recording.notes, *([] if known else [_NO_LINES]))
    texts = lines.texts_around(known, origin)
    return dataclasses.replace(recording, instructions=instructions, texts=texts, counted=bool(counts), notes=notes)
