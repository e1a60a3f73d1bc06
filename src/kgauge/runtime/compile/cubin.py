"""Compiles a program with NVRTC, through the cache. Any architecture can be targeted without a driver."""

import contextlib
import hashlib
import re

from kgauge.errors import SetupError
from kgauge.runtime.bounded import BoundedDict
from kgauge.runtime.compile import toolkit
from kgauge.runtime.compile.cache import Artifact, cache_key, cached
from kgauge.runtime.compile.diagnostics import SOURCE_NAME, compile_error
from kgauge.runtime.compile.nvrtc import nvrtc_version, run_nvrtc
from kgauge.runtime.compile.program import Program, scan_includes

_origins: BoundedDict[bytes, tuple[Program, str]] = BoundedDict(4096)


def compile_cubin(program: Program, arch: str) -> Artifact:
    """Machine code. Its notes hold the kernel's "symbol", its "signature" codes and the cache "key"."""
    artifact = _compile_cached(_with_lines(program), arch, "CUBIN")
    _origins.put(hashlib.sha256(artifact.code).digest(), (program, arch))
    return artifact


def origin_of(cubin: bytes) -> tuple[str, str] | None:
    """The source and the PTX of a cubin that `compile_cubin` gave this process, unless a header has changed since."""
    if (origin := _origins.get(hashlib.sha256(cubin).digest())) is None or compile_cubin(*origin).code != cubin:
        return None
    program, arch = origin
    return program.source, _compile_cached(_with_lines(program), arch, "PTX").code.rstrip(b"\0").decode()


def _with_lines(program: Program) -> Program:
    """Line information changes no instruction, and lets a profile name the user's lines."""
    if {"-lineinfo", "--generate-line-info"} & set(program.options):  # NVRTC 12.6 refuses a flag that is given twice
        return program
    return program._replace(options=("-lineinfo", *program.options))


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
    names = [program.name]
    if program.describe:
        names.append(f"&kg::signature::carrier<kg::signature::Of<decltype(&{program.name})>::type>")
    code, log, lowered = run_nvrtc(program.source, SOURCE_NAME, flags, names, form)
    if code is None:
        lacks_header = re.search("(cannot|could not) open source file", log)
        raise compile_error(program, log, toolkit.missing_headers() if lacks_header else None)
    signature = [int(number) for name in lowered[1:] for number in re.findall(r"Li(\d+)E", name)]
    return Artifact(code, {"symbol": lowered[0], "signature": signature, "key": key})
