"""Host C and C++ code that is compiled on first use, cached, and loaded with ctypes."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kgauge import settings
from kgauge.errors import CompileError, SetupError

_COMPILERS = {"c": ("CC", ("cc", "gcc", "clang")), "c++": ("CXX", ("c++", "g++", "clang++"))}


def host_compiler(language: str, needed_for: str) -> tuple[str, ...]:
    """The command of the host's "c" or "c++" compiler."""
    variable, names = _COMPILERS[language]
    chosen = settings.host_compiler(variable)
    for command in [shlex.split(chosen)] if chosen else [[name] for name in names]:
        if command and (path := shutil.which(command[0])):
            return (path, *command[1:])
    tried = f"{variable} is {chosen!r}, which does not exist" if chosen else f"none of {', '.join(names)} is on PATH"
    raise SetupError(
        f"{needed_for} needs a {language.upper()} compiler, but {tried}. Install {names[1]}, or set {variable}."
    )


@functools.cache
def compiler_version(compiler: tuple[str, ...]) -> str:
    banner = run_compiler(compiler, ["--version"], "").decode(errors="replace").partition("\n")[0]
    return f"{banner} {platform.machine()} {' '.join(platform.libc_ver())}"


def run_compiler(compiler: Sequence[str], flags: Sequence[str], text: str) -> bytes:
    """Run the compiler on `text` and give its standard output."""
    # A preloaded sanitizer belongs in this process, not in the compiler; and messages are parsed, so keep them English.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"} | {"LC_ALL": "C"}
    done = subprocess.run([*compiler, *flags], input=text.encode(), capture_output=True, env=environment, check=False)
    if done.returncode:
        log = done.stderr.decode(errors="replace")
        raise CompileError(f"{Path(compiler[0]).name} failed:\n{log}", log)
    return done.stdout


def build_library(compiler: Sequence[str], language: str, text: str, flags: Sequence[str]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="kgauge-") as folder:
        output = Path(folder) / "library.so"
        run_compiler(compiler, ["-shared", "-fPIC", "-pipe", "-x", language, "-", *flags, "-o", str(output)], text)
        return output.read_bytes()


def load_library(code: bytes, *, export_symbols: bool = False) -> ctypes.CDLL:
    """Load a shared library from a private copy, so that pruning or damaging the cache cannot crash a process."""
    mode = ctypes.RTLD_GLOBAL if export_symbols else ctypes.RTLD_LOCAL
    failure: OSError | None = None
    for folder in (None, settings.cache_dir()):  # the temporary directory may be mounted noexec
        try:
            with tempfile.NamedTemporaryFile(prefix=f"kgauge-{os.urandom(8).hex()}", suffix=".so", dir=folder) as file:
                file.write(code)
                file.flush()
                return ctypes.CDLL(file.name, mode)
        except OSError as error:
            failure = failure or error
    raise SetupError(f"Cannot load compiled host code: {failure}") from failure
