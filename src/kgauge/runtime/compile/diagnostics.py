"""Turns a compiler's log into an error that leads with the first message and its line."""

import re

from kgauge.errors import CompileError
from kgauge.runtime.compile.program import Program

SOURCE_NAME = "kernel.cu"
LOOKUP_NAME = "kernel-name"  # the "file" in which kgauge's own code names the kernel
_MAX_LOG_CHARACTERS = 4000

# NVRTC writes "file(3): error: text", and host compilers "file:3:7: error: text".
_ERROR = re.compile(r"^(.+?)(?:\((\d+)\)|:(\d+):\d+): (?:fatal |catastrophic )?error(?: #[\w-]+)?: (.*)$", re.MULTILINE)


def first_error(log: str) -> tuple[str, int, str] | None:
    """The file, the line and the message."""
    match = _ERROR.search(log)
    return (match[1], int(match[2] or match[3]), match[4]) if match else None


def compile_error(program: Program, log: str, hint: str | None = None) -> CompileError:
    excerpt = log.strip()[:_MAX_LOG_CHARACTERS] + (f"\n\n{hint}" if hint else "")
    found = first_error(log)
    if found is None:
        return CompileError(f"Kernel {program.name} does not compile:\n{excerpt}", log)
    file, line, message = found
    if file in (LOOKUP_NAME, "__nv_name_map"):
        return CompileError(f"The source has no single __global__ function named {program.name}: {message}", log)
    place = f"line {line}" if file == SOURCE_NAME else f"line {line} of {file}"
    return CompileError(f"Kernel {program.name} does not compile. At {place}: {message}\n\n{excerpt}", log, line)
