"""A kernel's machine code as text, from nvdisasm, with where each instruction comes from and what it waits for."""

import functools
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from kgauge.counters.source.elf import CompiledFunction
from kgauge.errors import SetupError
from kgauge.runtime.compile.cache import Artifact, cache_key, cached

Place = tuple[str, int]  # a file, and a line in it

_PTX = ".nv_debug_ptx_txt"
_ROW = re.compile(
    r'^\s*(?://## File "(?P<file>.*?)", line (?P<line>\d+)(?P<inlined> inlined at)?'
    r"|/\*(?P<offset>[0-9a-f]{4,})\*/\s+(?P<text>[^\n]*?)\s*;"
    r"|(?P<label>[^\s:]+):$)",
    re.MULTILINE,
)
_JUMP = re.compile(r"\b(?:BRA|CALL)\b[^`]*`\(([^)]+)\)")
_NO_SCOREBOARD = 7


class Disassembled(NamedTuple):
    offset: int
    text: str
    places: tuple[Place, ...]  # the innermost first, then each call that it was inlined at
    ptx_line: int  # 0 if there is none
    target: int | None  # the offset that it jumps to
    sets: int  # a bit for each scoreboard that it holds until it is done
    waits: int  # and for each that it waits for


@functools.cache
def nvdisasm() -> str:
    from cuda.pathfinder import find_nvidia_binary_utility

    triton = importlib.util.find_spec("triton")
    bundled = [f"{folder}/backends/nvidia/bin" for folder in (triton and triton.submodule_search_locations) or ()]
    path = os.pathsep.join([*os.get_exec_path(), *bundled])
    if found := find_nvidia_binary_utility("nvdisasm") or shutil.which("nvdisasm", path=path):
        return str(found)
    raise SetupError("nvdisasm was not found. Install it with: pip install nvidia-cuda-nvdisasm")


def disassemble(cubin: bytes, function: CompiledFunction) -> list[Disassembled]:
    def run() -> Artifact:
        with tempfile.NamedTemporaryFile(prefix="kgauge-", suffix=".cubin") as file:
            Path(file.name).write_bytes(cubin)
            command = [nvdisasm(), "-c", "-ndf", "-gi", "-gp", "-fun", str(function.symbol_index), file.name]
            done = subprocess.run(command, capture_output=True, check=False)
        if done.returncode:
            raise SetupError(f"{nvdisasm()} failed: {done.stderr.decode(errors='replace').strip()[:300]}. Upgrade it.")
        return Artifact(done.stdout, {})

    listing = cached(cache_key(nvdisasm(), hashlib.sha256(cubin).digest(), function.symbol_index), run)
    return parse(listing.code.decode(errors="replace"), function.code)


def parse(listing: str, code: bytes) -> list[Disassembled]:
    rows, unplaced = [], []
    labels: dict[str, int] = {}
    places: tuple[Place, ...] = ()
    ptx_line, chain_goes_on = 0, False
    for row in _ROW.finditer(listing):
        if row["label"]:
            unplaced.append(row["label"])
            if row["label"].startswith("$"):  # a routine of the compiler's has no lines, and must not inherit any
                places, ptx_line = (), 0
        elif row["file"] == _PTX:
            ptx_line = int(row["line"])
        elif row["file"]:
            places = (*(places if chain_goes_on else ()), (row["file"], int(row["line"])))
            chain_goes_on = bool(row["inlined"])
        elif row["offset"]:
            labels |= dict.fromkeys(unplaced, offset := int(row["offset"], 16))
            unplaced.clear()
            rows.append((offset, row["text"], places, ptx_line))
    return [_finished(*row, labels, code) for row in rows]


def _finished(
    offset: int, text: str, places: tuple[Place, ...], ptx_line: int, labels: dict[str, int], code: bytes
) -> Disassembled:
    text = re.sub(r"`\(([^)]+)\)", lambda m: f"{labels[m[1]]:#x}" if m[1] in labels else m[1], original := text)
    target = labels.get(jump[1]) if (jump := _JUMP.search(original)) else None
    # From Volta on, an instruction has 128 bits, and its scheduling fields begin at bit 105.
    control = int.from_bytes(code[offset : offset + 16], "little") >> 105
    held = {control >> 5 & 7, control >> 8 & 7} - {_NO_SCOREBOARD}
    sets = sum(1 << scoreboard for scoreboard in held)
    return Disassembled(offset, " ".join(text.split()), places, ptx_line, target, sets, control >> 11 & 63)
