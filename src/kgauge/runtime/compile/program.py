"""A kernel's text with all that decides what it compiles to."""

import functools
import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:[<"]([^>"\n]+)[>"]|(\w))', re.MULTILINE)


def include_dir() -> str:
    """The directory that holds kgauge's CUDA headers, for `-I`."""
    return str(Path(__file__).parents[2] / "include")


class Program(NamedTuple):
    source: str
    name: str  # a C++ expression, such as "scale" or "ns::scale<float>"
    defines: tuple[tuple[str, str], ...] = ()
    include_dirs: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    arch: str | None = None  # None: the device's own
    describe: bool = True  # whether to find out the parameters' types

    def flags(self) -> list[str]:
        """The flags that NVRTC and the host compiler spell alike."""
        return [f"-D{name}={value}" for name, value in self.defines] + [f"-I{path}" for path in self.search_path()]

    def search_path(self) -> list[str]:
        from_options = [match[1] for option in self.options if (match := _INCLUDE_OPTION.fullmatch(option))]
        return [*self.include_dirs, *from_options, include_dir()]


_INCLUDE_OPTION = re.compile(r"(?:-I|--include-path=)\s*(.+)")
_PRE_INCLUDE_OPTION = re.compile(r"(?:-include|--pre-include)[= ]\s*(.+)")


class Includes(NamedTuple):
    digest: str  # changes when any included file does
    needs_toolkit: bool  # some header is in none of the program's directories
    texts: tuple[str, ...]  # the source, and the user's own headers


@functools.cache
def _own_headers_digest() -> bytes:
    digest = hashlib.sha256()
    for folder, _, names in sorted(os.walk(include_dir())):
        for name in sorted(names):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.digest()


def scan_includes(program: Program, own_headers: bytes | None = None) -> Includes:
    """Follow `#include` lines through the program's directories, whatever conditions surround them.

    `own_headers` stands for kgauge's headers in the digest, in place of their text.
    """
    directories = [Path(path) for path in program.search_path()]
    forced = [match[1] for option in program.options if (match := _PRE_INCLUDE_OPTION.fullmatch(option))]
    pending = [(program.source + "".join(f'\n#include "{name}"' for name in forced), Path())]
    digest, seen, missing, computed = hashlib.sha256(), set(), False, False
    texts = []
    while pending:
        text, folder = pending.pop()
        texts.append(text)
        for name, macro in _INCLUDE.findall(text):
            if name.startswith("kgauge/"):  # these include only one another
                digest.update(own_headers or _own_headers_digest())
                continue
            computed |= bool(macro)
            path = next((d / name for d in (folder, *directories) if name and (d / name).is_file()), None)
            missing |= path is None
            if path is not None and (path := path.resolve()) not in seen:
                seen.add(path)
                content = path.read_bytes()
                digest.update(hashlib.sha256(content).digest())
                pending.append((content.decode(errors="replace"), path.parent))
    if computed:  # `#include MACRO` can name any file
        for path in sorted(path for d in directories for path in d.rglob("*") if path.is_file()):
            digest.update(f"{path}:{path.stat().st_mtime_ns}:{path.stat().st_size}".encode())
    return Includes(digest.hexdigest(), missing, tuple(texts))
