"""Which line of the user's each instruction is charged to, and that line's text."""

import linecache
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePath
from typing import NamedTuple

from kgauge.compat import sources
from kgauge.counters.source.disassembly import Disassembled, Place
from kgauge.runtime.compile.cubin import origin_of
from kgauge.runtime.compile.diagnostics import SOURCE_NAME

_LIBRARY = re.compile(
    r"/(triton/language|_inductor/runtime|torch/include|cupy/_core/include|kgauge/include|usr/include"
    r"|nvidia/\w+/include|targets/[\w-]+/include|cuda[\d.-]*/include)/"
)
_PTX_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"(.*?)"', re.MULTILINE)
_PTX_LOC = re.compile(r"\s*\.loc\s+(\d+ \d+ \d+)(?:.*inlined_at (\d+ \d+ \d+))?(?:.*?//(.*))?")
_TRITON_CALLER = re.compile(r"@\[ (.+?):(\d+)")
_LINE_DIRECTIVE = re.compile(r'\s*#\s*(?:line\s+)?(\d+)(?:\s+"(.*)")?')
_CONTEXT_LINES = 1


class Origin(NamedTuple):
    """What a cubin was compiled from, where this process still has it."""

    source: str | None = None
    name: str = SOURCE_NAME  # of the source's file, which is not on disk
    ptx: str | None = None


def origin(cubin: bytes, symbol: str, code: Sequence[Disassembled]) -> Origin:
    if ours := origin_of(cubin):
        return Origin(ours[0], SOURCE_NAME, ours[1])
    if not (first := next((each.places[-1][0] for each in code if each.places), None)):
        return Origin()
    if ptx := sources.triton_ptx(cubin):
        return Origin(ptx=ptx)
    return Origin() if linecache.getlines(first) else Origin(sources.cupy_code(symbol), PurePath(first).name)


def user_places(code: Sequence[Disassembled], origin: Origin, weights: Mapping[int, int]) -> list[Place | None]:
    """For each instruction, the innermost line that is no library's. `weights` says how much each offset ran."""
    # The PTX is the better witness: Triton's cubins lack the inlining, and after #line ptxas names wrong files.
    from_ptx = ptx_chains(origin.ptx) if origin.ptx else None
    chains = [each.places if from_ptx is None else from_ptx.get(each.ptx_line, ()) for each in code]
    own = [next((place for place in chain if place[1] and not _LIBRARY.search(place[0])), None) for chain in chains]
    calls = defaultdict(list)
    for index, each in enumerate(code):
        if each.target is not None and "CALL" in each.text:
            calls[each.target].append(index)
    places: list[Place | None] = []
    caller = None
    for each, place, chain in zip(code, own, chains, strict=True):
        # A routine that was not inlined, such as a slow division, goes to the call that ran most.
        if each.offset in calls:
            busiest = max(calls[each.offset], key=lambda index: weights.get(code[index].offset, 0))
            caller = places[busiest] if busiest < len(places) else own[busiest]
        nameless = places[-1] if places and chain and not chain[-1][1] else None  # line 0 is the compiler's own
        places.append(place or caller or nameless or (chain[-1] if chain else None))
    return [place and (_shown(place[0], origin), place[1]) for place in places]


def _shown(file: str, origin: Origin) -> str:
    """NVRTC puts the working directory before a name that has none."""
    name = PurePath(file).name
    return name if origin.source is not None and (name == origin.name or f'"{name}"' in origin.source) else file


def ptx_chains(ptx: str) -> dict[int, tuple[Place, ...]]:
    """By line of the PTX: where it comes from, and then each call that it was inlined at."""
    files = dict(_PTX_FILE.findall(ptx))
    by_name = {PurePath(file).name: file for file in files.values()}
    latest: dict[str, tuple[Place, ...]] = {}
    chains: dict[int, tuple[Place, ...]] = {}
    chain, heading = tuple[Place, ...](), 0
    for number, text in enumerate(ptx.split("\n"), 1):
        if loc := _PTX_LOC.match(text):
            file, line, _ = loc[1].split()
            commented = [
                (by_name[name], int(at)) for name, at in _TRITON_CALLER.findall(loc[3] or "") if name in by_name
            ]
            chain = latest[loc[1]] = ((files[file], int(line)), *(commented or latest.get(loc[2], ())))
            # A function's first instructions come from lines before its first .loc, which is that of its heading.
            chains |= dict.fromkeys(range(heading or number, number), chain)
            heading = 0
        elif ".entry" in text or ".func" in text:
            heading = number
        chains[number] = chain
    return chains


def texts_around(places: Collection[Place], origin: Origin) -> dict[str, dict[int, str]]:
    """The text of these lines and their neighbours, by file and line."""
    in_source = _by_presumed_place(origin)
    texts: dict[str, dict[int, str]] = {}
    for file in {file for file, _ in places}:
        linecache.checkcache(file)
    for file, line in set(places):
        for near in range(max(line - _CONTEXT_LINES, 1), line + _CONTEXT_LINES + 1):
            on_disk = linecache.getlines(file) if file != origin.name else []
            text = (on_disk[near - 1] if near <= len(on_disk) else None) if on_disk else in_source.get((file, near))
            if text is not None:
                texts.setdefault(file, {})[near] = text.rstrip()
    return texts


def _by_presumed_place(origin: Origin) -> dict[Place, str]:
    found, file, line = {}, origin.name, 1
    for text in origin.source.split("\n") if origin.source else ():
        if directive := _LINE_DIRECTIVE.match(text):
            file, line = directive[2] or file, int(directive[1])
        else:
            found[file, line], line = text, line + 1
    return found
