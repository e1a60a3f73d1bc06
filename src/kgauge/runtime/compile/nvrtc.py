"""The NVRTC library.

It is called through ctypes. Importing cuda-bindings' wrapper takes longer than a whole first call with a warm cache.
"""

import ctypes
import functools
import os
from collections.abc import Sequence
from typing import NamedTuple

from kgauge.runtime.bounded import once
from kgauge.runtime.compile import toolkit


class Output(NamedTuple):
    code: bytes | None  # None if compiling failed
    log: str
    lowered_names: list[str]


@once  # a second thread would find it half loaded, before its builtins
def _library() -> ctypes.CDLL:
    return toolkit.load_library("nvrtc")


@functools.cache
def _version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def nvrtc_version() -> str:
    return "NVRTC {}.{}".format(*_version())


def run_nvrtc(source: str, file_name: str, flags: Sequence[str], names: Sequence[str], form: str) -> Output:
    """`form` is "CUBIN" or "PTX". `names` are C++ expressions whose mangled names are wanted."""
    nvrtc, program = _library(), ctypes.c_void_p()
    if _version() >= (12, 9):  # NVRTC's own cache would start the driver, and store a second copy elsewhere
        flags = [*flags, "--no-cache"]
    if status := nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), file_name.encode(), 0, None, None):
        return Output(None, f"NVRTC failed with status {status}", [])

    def fetch(part: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{part}")(program, data)
        return data.raw

    def lowered(name: str) -> str:
        text = ctypes.c_char_p()
        nvrtc.nvrtcGetLoweredName(program, name.encode(), ctypes.byref(text))
        return (text.value or b"").decode()

    try:
        for name in names:
            nvrtc.nvrtcAddNameExpression(program, name.encode())
        status = nvrtc.nvrtcCompileProgram(
            program, len(flags), (ctypes.c_char_p * len(flags))(*map(os.fsencode, flags))
        )
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            return Output(None, log or f"NVRTC failed with status {status}", [])
        return Output(fetch(form), log, [lowered(name) for name in names])
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
