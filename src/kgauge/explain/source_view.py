"""Profiles as the page lays them out: the findings that lead it, and each kernel's source with its heat."""

import itertools
import os
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kgauge.counters.analysis.profiles import Finding, KernelProfile, ProfiledInstruction, ProfiledLine
from kgauge.cupti.kernel_names import short_name
from kgauge.display.table import clipped
from kgauge.explain.findings import EntryFindings, Findings

MAX_LEADS, MAX_KERNELS, MAX_LINES, MAX_INSTRUCTIONS = 8, 3, 16, 40
_COOLEST, _REMARKABLE, _CONTEXT = 0.015, 0.05, 1

file_name = os.path.basename


class Lead(NamedTuple):
    finding: Finding
    where: str
    anchor: str


class Leads(NamedTuple):
    profiled: bool
    first: list[Lead]
    others: int
    at_roof: list[str]


class SourceRow(NamedTuple):
    number: int | None
    text: str
    line: ProfiledLine | None  # None for a neighbour that has no code
    after_gap: bool = False
    codes: Sequence[str] = ()  # of the findings that name it
    instructions: Sequence[ProfiledInstruction] = ()
    left_out: int = 0

    @property
    def remark(self) -> str:
        if self.line is None or not (self.codes or _heat(self.line) >= _REMARKABLE):
            return ""
        return "; ".join(filter(None, (self.line._waits, self.line._transactions)))


def anchor(findings: Findings, entry: EntryFindings) -> str:
    entries = (each for point in findings.points for each in point.entries)
    return f"entry-{next(number for number, each in enumerate(entries) if each is entry)}"


def main_kernels(entry: EntryFindings) -> list[KernelProfile]:
    return entry.profile._main_kernels()[:MAX_KERNELS] if entry.profile else []


def leads(findings: Findings) -> Leads:
    """By the share of its entry's time that each would save."""
    ranked, at_roof, profiled = [], [], False
    for point in findings.points:
        for entry in point.entries:
            kernels = main_kernels(entry)
            profiled |= bool(kernels)
            total_us = sum(kernel.duration_us or 0 for kernel in entry.profile or ()) or 1
            for kernel in kernels:
                where = f"{point.label}, {entry.name}" + f", {short_name(kernel.name, 40)}" * (len(kernels) > 1)
                at_roof += [where] * kernel.at_roof
                for finding in kernel.findings:
                    saved = (kernel.duration_us or 0) / total_us * (1 - 1 / (finding.speedup or 1))
                    ranked.append((saved, Lead(finding, where, anchor(findings, entry))))
    first = [lead for _, lead in sorted(ranked, key=lambda pair: -pair[0])[:MAX_LEADS]]
    more = [f"{len(at_roof) - MAX_LEADS} more"] * (len(at_roof) > MAX_LEADS)
    return Leads(profiled, first, len(ranked) - len(first), at_roof[:MAX_LEADS] + more)


def _heat(line: ProfiledLine) -> float:
    return max(line.time_share, line.caused_share)


def listing(kernel: KernelProfile) -> Iterator[tuple[str | None, list[SourceRow]]]:
    """By file, the hottest first: the warm lines and their neighbours."""
    warm = [line for line in sorted(kernel.lines, key=_heat, reverse=True)[:MAX_LINES] if _heat(line) >= _COOLEST]
    named = [(finding.file, finding.line) for finding in kernel.findings if finding.file]
    places = [(line.file, line.line) for line in warm] + named
    for file in dict.fromkeys(file for file, _ in places):
        if file is None:
            bare = sorted((line for line in warm if line.file is None), key=lambda line: line.instructions[0].offset)
            yield None, [SourceRow(None, line.text, line, codes=_codes(kernel, line)) for line in bare]
        else:
            yield file, list(_rows(kernel, file, {number for each, number in places if each == file and number}))


def _codes(kernel: KernelProfile, line: ProfiledLine) -> list[str]:
    return [finding.code for finding in kernel.findings if finding.text == line.text]


def _rows(kernel: KernelProfile, file: str, wanted: set[int]) -> Iterator[SourceRow]:
    texts, lines = kernel.source.get(file, {}), {line.line: line for line in kernel.lines if line.file == file}
    near = {number + step for number in wanted for step in range(-_CONTEXT, _CONTEXT + 1)}
    numbers = sorted(wanted | {number for number in near if texts.get(number)})
    shown = textwrap.dedent("\n".join(texts.get(number, "") for number in numbers)).split("\n")
    for (before, number), text in zip(itertools.pairwise([numbers[0], *numbers]), shown, strict=True):
        code = line.instructions if (line := lines.get(number)) else ()
        hottest = sorted(code, key=lambda each: -each.time_share)[:MAX_INSTRUCTIONS]
        codes = [finding.code for finding in kernel.findings if (finding.file, finding.line) == (file, number)]
        in_order = sorted(hottest, key=lambda each: each.offset)
        yield SourceRow(
            number, clipped(text, 240), line, number > before + 1, codes, in_order, len(code) - len(hottest)
        )
