"""NVRTC. It compiles for any architecture without a driver."""

import contextlib
import functools
import re
from typing import Any

from kgauge.errors import SetupError
from kgauge.runtime.cache import Artifact, cache_key, cached
from kgauge.runtime.cuda import toolkit
from kgauge.runtime.diagnostics import SOURCE_NAME, compile_error
from kgauge.runtime.program import Program, scan_includes


@functools.cache
def _nvrtc() -> Any:
    from cuda.bindings import nvrtc

    try:
        nvrtc.nvrtcVersion()
    except (RuntimeError, OSError) as error:
        raise SetupError(f"NVRTC was not found. {toolkit.INSTALL_HINT}") from error
    return nvrtc


@functools.cache
def nvrtc_version() -> str:
    _, major, minor = _nvrtc().nvrtcVersion()
    return f"NVRTC {major}.{minor}"


def compile_cubin(program: Program, arch: str) -> Artifact:
    """Machine code. Its notes hold the kernel's "symbol", its "signature" codes and the cache "key"."""
    return _compile_cached(program, arch, "CUBIN")


def compile_ptx(program: Program, arch: str) -> str:
    return _compile_cached(program._replace(describe=False), arch, "PTX").code.rstrip(b"\0").decode()


def _compile_cached(program: Program, arch: str, form: str) -> Artifact:
    if program.describe:
        program = program._replace(source=program.source + "\n\n#include <kgauge/signature.cuh>\n")
    includes = scan_includes(program)
    flags = [f"-arch={arch}", *program.flags()]
    if not any(re.match(r"--?std\b", option) for option in program.options):
        flags.append("-std=c++17")
    if includes.needs_toolkit:
        with contextlib.suppress(SetupError):  # then the compiler names the header that it lacks
            flags += [f"-I{path}" for path in toolkit.header_dirs()]
    flags += program.options
    key = cache_key(nvrtc_version(), form, program.source, program.name, flags, includes.digest)
    return cached(key, lambda: _compile(program, flags, form, key))


def _compile(program: Program, flags: list[str], form: str, key: str) -> Artifact:
    nvrtc = _nvrtc()
    names = [program.name.encode()]
    if program.describe:
        names.append(f"&kg::signature::carrier<kg::signature::Of<decltype(&{program.name})>::type>".encode())
    _, handle = nvrtc.nvrtcCreateProgram(program.source.encode(), SOURCE_NAME.encode(), 0, [], [])
    try:
        for name in names:
            nvrtc.nvrtcAddNameExpression(handle, name)
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(flags), [flag.encode() for flag in flags])
        if status:
            log = _fetch(handle, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise compile_error(program, log or status.name)
        symbol, *carrier = [nvrtc.nvrtcGetLoweredName(handle, name)[1].decode() for name in names]
        signature = [int(code) for name in carrier for code in re.findall(r"Li(\d+)E", name)]
        return Artifact(_fetch(handle, form), {"symbol": symbol, "signature": signature, "key": key})
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def _fetch(handle: Any, part: str) -> bytes:
    nvrtc = _nvrtc()
    data = bytearray(getattr(nvrtc, f"nvrtcGet{part}Size")(handle)[1])
    getattr(nvrtc, f"nvrtcGet{part}")(handle, data)
    return bytes(data)
