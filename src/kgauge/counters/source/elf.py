"""What a cubin's ELF tables say about one of its kernels."""

import struct
from typing import NamedTuple

_HEADER, _SECTION, _SYMBOL = struct.Struct("<8xB31xQI8x2H"), struct.Struct("<2I16x2QI20x"), struct.Struct("<I20x")
_ATTRIBUTE, _FOR_FUNCTION = struct.Struct("<2BH"), struct.Struct("<2I")
_SIZED_ATTRIBUTE = 4
_STACK_BYTES, _REGISTERS = 0x12, 0x2F  # EIATTR_MIN_STACK_SIZE, EIATTR_REGCOUNT
_RESERVED_SHARED_BYTES = 1024  # from sm_90 on, a kernel's section includes what the driver keeps


class CompiledFunction(NamedTuple):
    symbol_index: int
    code: bytes
    registers: int
    local_bytes: int  # for each thread
    shared_bytes: int  # static


def read_function(cubin: bytes, symbol: str) -> CompiledFunction | None:
    """None if the cubin has no such kernel."""
    abi, table, flags, count, names = _HEADER.unpack_from(cubin)
    architecture = (flags >> 8 if abi >= 8 else flags) & 0xFF
    headers = [_SECTION.unpack_from(cubin, table + _SECTION.size * n) for n in range(count)]

    def text(section: int, at: int) -> str:
        start = headers[section][2] + at
        return cubin[start : cubin.index(b"\0", start)].decode(errors="replace")

    sections = {text(names, name): (offset, size, link) for name, _, offset, size, link in headers}

    def content(name: str) -> bytes:
        offset, size, _ = sections[name]
        return cubin[offset : offset + size]

    if f".text.{symbol}" not in sections:
        return None
    strings = sections[".symtab"][2]
    index = next(
        n for n, (name,) in enumerate(_SYMBOL.iter_unpack(content(".symtab"))) if text(strings, name) == symbol
    )
    facts = _attributes(content(".nv.info"), index)
    shared = sections.get(f".nv.shared.{symbol}", (0, 0))[1]
    shared = max(shared - _RESERVED_SHARED_BYTES * (architecture >= 90), 0)
    return CompiledFunction(index, content(f".text.{symbol}"), facts[_REGISTERS], facts.get(_STACK_BYTES, 0), shared)


def _attributes(info: bytes, function: int) -> dict[int, int]:
    found, at = {}, 0
    while at < len(info):
        form, attribute, size = _ATTRIBUTE.unpack_from(info, at)
        at += _ATTRIBUTE.size
        if form == _SIZED_ATTRIBUTE:
            if size == _FOR_FUNCTION.size and (pair := _FOR_FUNCTION.unpack_from(info, at))[0] == function:
                found[attribute] = pair[1]
            at += size
    return found
