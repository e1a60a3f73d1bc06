"""Builds the simulator, and kernels for it, with the host's C++ compiler."""

import ctypes
import functools
import hashlib
import re
from pathlib import Path

from kgauge import settings
from kgauge.errors import CompileError, KgaugeError, SetupError, UnsupportedError
from kgauge.runtime.compile import native
from kgauge.runtime.compile.cache import Artifact, cache_key, cached
from kgauge.runtime.compile.cubin import compile_cubin
from kgauge.runtime.compile.diagnostics import LOOKUP_NAME, SOURCE_NAME, compile_error, first_error
from kgauge.runtime.compile.program import Program, include_dir, scan_includes

_HERE = Path(__file__).parent
# Generated code asks for each fused multiply-add by name, and integers wrap as they do on the GPU.
_FLAGS = ("-std=c++17", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-fwrapv", "-w", f"-I{_HERE / 'include'}")
_SANITIZER_FLAGS = ("-g", "-fsanitize=address,alignment", "-fno-sanitize-recover=all", "-DKG_SIM_ASAN")
# Two kernels may define the same names differently, so neither may bind to the other's.
# With tree-ter, g++ 12 can crash on an integer select inside a minimum or a maximum.
_KERNEL_FLAGS = ("-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics", "-fvisibility=hidden", "-fno-tree-ter")

_ENTRY_POINTS = """
#include <kgauge/signature.cuh>
#pragma GCC visibility push(default)
#line 1 "{lookup}"
extern "C" void kg_sim_entry(void** arguments) {{ kg_sim_call<&{name}>(&{name}, arguments); }}
extern "C" int kg_sim_signature(int* to) {{ return kg_sim_list(kg::signature::Of<decltype(&{name})>::type(), to); }}
extern "C" void* kg_sim_anchor() {{ static thread_local char anchor; return &anchor; }}
"""

_LINE_MARK = re.compile(r'^# (\d+) "(.*)".*\n', re.MULTILINE)
_DYNAMIC_SHARED = re.compile(r"\bextern\s+([^;{}]*?)\b__kg_shared__\b([^;]*?)(\w+)\s*\[\s*\]((?:\s*\[[^\]]*\])*)[^;]*;")
_ALIGNMENT = re.compile(r"__attribute__\s*\(\(\s*aligned\s*\(.*?\)\s*\)\)|alignas\s*\(.*?\)")


def _compiler() -> tuple[str, ...]:
    return native.host_compiler("c++", "The sim platform")


def compiler_version() -> str:
    return native.compiler_version(_compiler())


@functools.cache
def _flags() -> tuple[str, ...]:
    if not settings.sanitize_sim():
        return _FLAGS
    if not hasattr(ctypes.CDLL(None), "__asan_init"):
        raise SetupError(
            "KGAUGE_SIM_ASAN=1 needs AddressSanitizer in the process. Start Python with "
            'LD_PRELOAD="$(g++ -print-file-name=libasan.so)" and ASAN_OPTIONS=detect_leaks=0.'
        )
    return _FLAGS + _SANITIZER_FLAGS


@functools.cache
def _headers_digest() -> str:
    paths = sorted([*_HERE.rglob("*.h"), *_HERE.rglob("*.cuh"), *Path(include_dir()).glob("kgauge/*.cuh")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def compile_machine() -> Artifact:
    text = "".join((_HERE / name).read_text() for name in ("machine.cpp", "async_copies.cpp"))
    key = cache_key(compiler_version(), _flags(), _headers_digest(), text)
    return cached(key, lambda: Artifact(native.build_library(_compiler(), "c++", text, _flags()), {}))


def compile_kernel(program: Program) -> Artifact:
    """A shared library. Its notes hold the cache "key"."""
    flags = [*_flags(), *program.flags(), *(option for option in program.options if re.match(r"-[DU]\w", option))]
    includes = scan_includes(program).digest
    key = cache_key(compiler_version(), flags, _KERNEL_FLAGS, _headers_digest(), program.source, program.name, includes)
    return cached(key, lambda: Artifact(_build(program, flags), {"key": key}))


def _build(program: Program, flags: list[str]) -> bytes:
    entry_points = _ENTRY_POINTS.format(name=program.name, lookup=LOOKUP_NAME)
    text = f'#include <sim_cuda.h>\n#line 1 "{SOURCE_NAME}"\n{program.source}\n{entry_points}'
    try:
        expanded = native.run_compiler(_compiler(), ["-E", "-x", "c++", *flags, "-"], text).decode(errors="replace")
        return native.build_library(_compiler(), "c++-cpp-output", _rewrite(expanded), [*_flags(), *_KERNEL_FLAGS])
    except CompileError as error:
        raise _explain(program, error.log) from None


def _rewrite(text: str) -> str:
    if (at := text.find("__kg_asm__")) >= 0:
        mark = list(_LINE_MARK.finditer(text, 0, at))[-1]
        line = int(mark[1]) + text.count("\n", mark.end(), at)
        raise CompileError("", f"{mark[2]}:{line}:1: error: inline PTX (asm); <kgauge/ptx.cuh> has portable functions")
    return _DYNAMIC_SHARED.sub(_alias_dynamic_shared, text).replace("__kg_shared__", "thread_local")


def _alias_dynamic_shared(match: re.Match[str]) -> str:
    element = " ".join(_ALIGNMENT.sub("", _LINE_MARK.sub("", match[1] + match[2])).split())
    name, extents = match[3], match[4]
    alias = f"static {element} (&{name})[]{extents} = *({element} (*)[]{extents})kg_sim_dynamic_shared;"
    return alias + "\n" * match[0].count("\n")


def _explain(program: Program, log: str) -> KgaugeError:
    """NVRTC is the judge of whether the text is wrong or the simulator falls short."""
    try:
        compile_cubin(program._replace(describe=True), program.arch or "sm_90")
    except CompileError as error:
        return error
    except SetupError:
        if "inline PTX" not in log:
            return compile_error(program, log)
    file, line, message = first_error(log) or (SOURCE_NAME, 0, log)
    return UnsupportedError(
        f"The sim platform cannot emulate kernel {program.name}. At line {line} of {file}: {message}. "
        "Run it on a GPU, or put that part behind #ifndef KG_SIM."
    )
