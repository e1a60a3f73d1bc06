"""What a tuning run used of the user's files that the digest of its source does not cover.

Each dependency is a label and a digest. A label names a file, or a top-level definition in one, so that another process
can find it again, also in a checkout that has moved:

    END in module ops.kernels      helper in this file      file ../cuda/scale.cu      file $PWD/scale.cu
"""

import ast
import collections
import contextlib
import functools
import os
import re
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from kgauge.tuner.candidates.definitions import (
    EVERYTHING,
    Definitions,
    definitions_in,
    digest_of_bytes,
    file_of,
    imports_in,
    names_read,
    places_of,
    submodules_of,
)
from kgauge.tuner.candidates.recording import CallRecording
from kgauge.tuner.candidates.sources import Reach, is_installed

_LABEL = re.compile(r"(?:(\S+) in )?(?:module (.+)|this file|file (.+))", re.DOTALL)
_WORKING_DIRECTORY = "$PWD/"
_MAX_READ_BYTES = 16 << 20  # a larger file is data, and counts by its size
# What counts also where a library reads it. The rest of what libraries read is their own caches and settings.
_SOURCE_SUFFIXES = (".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".hpp", ".inc", ".inl", ".jinja", ".j2")
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/include/", "/usr/local/cuda")
_BY_COMPUTED_NAME = {"getattr", "vars", "globals", "attrgetter"}
_PRIVATE = re.compile("_[^_]")
MAX_OF_A_KIND = 5000  # definitions, and files
_IMPORTED_AT = time.time()
_EDITED = "edited while it was running"


class _File(NamedTuple):
    path: Path
    module: str
    package: str


class _Want(NamedTuple):
    file: _File
    name: str
    attributes: frozenset[str] = frozenset()  # what the code that asks may read of it, should it be a module
    called: bool = False  # by an import or by a kernel


def is_cut_short(labels: Collection[str]) -> bool:
    """Whether recording has stopped at its limit."""
    definitions = sum(bool(match and match[1]) for match in map(_LABEL.fullmatch, labels))
    return max(definitions, len(labels) - definitions) >= MAX_OF_A_KIND


class Dependencies:
    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self.recording = CallRecording()
        self._found: dict[str, str] = {}
        self._files: dict[str, str] = {}
        self._handled: set[object] = set()
        self._wanted: collections.deque[_Want] = collections.deque()
        self._own_packages: dict[str, bool] = {}
        self._file_of, self._submodules = functools.cache(file_of), functools.cache(submodules_of)
        self._resolved = functools.cache(lambda path: Path(path).resolve())
        self._parsed: dict[Path, Definitions] = {}

    def changed(self, recorded: Mapping[str, str]) -> str | None:
        """The label of one that is not as it was recorded."""
        return next((label for label, digest in recorded.items() if self._digest(label) != digest), None)

    def found(self) -> dict[str, str]:
        """Those of all that has been recorded so far."""
        recording = self.recording
        for identity, (code, names) in list(recording.executed.items()):
            if identity not in self._handled and code.co_name != "<module>" and self._is_own(code.co_filename, names):
                self._note_executed(code, names)
            self._handled.add(identity)
        for module in recording.imported - self._handled:
            self._want_from(module, EVERYTHING, frozenset())
        while self._wanted and len(self._found) < MAX_OF_A_KIND:  # the nearest first
            self._follow(self._wanted.popleft())
        for path in sorted(recording.read.keys() - self._handled, key=lambda p: (not p.endswith(_SOURCE_SUFFIXES), p)):
            if len(self._files) < MAX_OF_A_KIND and self._is_input(path, recording.read[path]):
                self._add_file(self._file_label(Path(path)))
        self._handled |= recording.imported | recording.read.keys()
        gone = {self._file_label(Path(p)) for p in list(recording.read) if os.path.abspath(p) in recording.written}
        return {label: digest for label, digest in (self._found | self._files).items() if label not in gone}

    def _is_own(self, path: str, names: Mapping[str, Any]) -> bool:
        """A library's generated code, such as Inductor's, lies outside its package and goes by the package's name."""
        package = str(names.get("__name__")).partition(".")[0]
        if package == "kgauge" or package in sys.stdlib_module_names:
            return False
        installed = is_installed(path) or is_installed(getattr(sys.modules.get(package), "__file__", None) or "")
        return not installed or package in self._reach.home or (package == "__main__" and not is_installed(path))

    def _is_input(self, path: str, reader: Mapping[str, Any]) -> bool:
        full = os.path.abspath(path)
        if full.startswith(_SYSTEM) or not os.path.isfile(full):
            return False
        by_user = self._is_own(str(reader.get("__file__", "")), reader)
        return by_user or (full.endswith(_SOURCE_SUFFIXES) and not is_installed(full))

    def _note_executed(self, code: CodeType, names: Mapping[str, Any]) -> None:
        file = _File(self._resolved(code.co_filename), str(names.get("__name__")), names.get("__package__") or "")
        # The digest leaves a class's private values out.
        is_method = "." in code.co_qualname and "<locals>" not in code.co_qualname
        if code in self._reach.codes and not (is_method and any(map(_PRIVATE.match, code.co_names))):
            read = names_read([code]) if _BY_COMPUTED_NAME.intersection(code.co_names) else set()
            self._want_used_by([code], file, {name for name in read if isinstance(names.get(name), ModuleType)})
        elif definitions := self._definitions(file.path):
            if file.path.stat().st_mtime > _IMPORTED_AT and not definitions.holds(code):
                self._found[f"{EVERYTHING} in {self._label(file)}"] = _EDITED
            self._wanted.append(_Want(file, definitions.name_around(code.co_firstlineno)))
            self._want_used_by([code], file, names_read([code]))

    def _want_used_by(self, codes: Sequence[CodeType], file: _File, read: set[str], *, called: bool = False) -> None:
        names = {name for code in codes for name in code.co_names}
        attributes = frozenset(names | {EVERYTHING for name in names & _BY_COMPUTED_NAME})
        read = read | {EVERYTHING for name in names & {"globals"}}
        self._wanted += [_Want(file, name, attributes, called) for name in sorted(read)]
        self._want_imports(codes, _Want(file, EVERYTHING, attributes, called))

    def _want_imports(self, codes: Sequence[CodeType], want: _Want) -> None:
        for module, taken in imports_in(codes, want.file.package):
            for name in taken:
                self._want_from(module, want.name if name == EVERYTHING else name, want.attributes, want.called)
            for whole in () if taken else {module, module.partition(".")[0]}:  # `import a.b` gives `a`
                for name in sorted(want.attributes):
                    self._want_from(whole, name, want.attributes, want.called)

    def _want_from(self, module: str, name: str, attributes: frozenset[str], called: bool = False) -> None:
        if not self._is_own_package(module.partition(".")[0]):
            return
        if (path := self._file_of(module)) and (found := self._definitions(path)) and found.statements(name):
            package = module if path.name == "__init__.py" else module.rpartition(".")[0]
            passed_on = frozenset() if name == EVERYTHING else attributes
            self._wanted.append(_Want(_File(path, module, package), name, passed_on, called))
        if name in self._submodules(module):
            for attribute in sorted(attributes):
                self._want_from(f"{module}.{name}", attribute, attributes, called)

    def _follow(self, want: _Want) -> None:
        """A function's body is followed only if it ran where no recording could see it. Else all code is in reach."""
        file, name, _, called = want
        if want in self._handled or not (definitions := self._definitions(file.path)):
            return
        first_time = (file.path, name, called) not in self._handled
        self._handled |= {want, (file.path, name, called)}
        for statement in definitions.statements(name):
            if (label := f"{name} in {self._label(file)}") not in self._found:
                self._found[label] = definitions.digest(name)
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._want_imports([definitions.compiled(statement)], want)
            elif first_time:
                codes, calls = definitions.unrecorded_code(statement, called=called)
                self._want_used_by(codes, file, names_read(codes), called=calls)

    def _is_own_package(self, package: str) -> bool:
        if package not in self._own_packages:
            places = places_of(package)
            self._own_packages[package] = bool(places) and self._is_own(f"{places[0]}/", {"__name__": package})
        return self._own_packages[package]

    def _definitions(self, path: Path) -> Definitions | None:
        """None for a template, a notebook's cell, and for a file that another machine has."""
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            if path not in self._parsed and path.suffix == ".py" and not path.parent.name.startswith("ipykernel_"):
                self._parsed[path] = definitions_in(path.read_bytes())
        return self._parsed.get(path)

    @property
    def _folder(self) -> Path:
        return self._reach.file.parent if self._reach.file and self._reach.file.is_file() else Path.cwd()

    def _label(self, file: _File) -> str:
        if file.path == self._reach.file:
            return "this file"
        by_name = file.module != "__main__" and self._file_of(file.module) == file.path
        return f"module {file.module}" if by_name else self._file_label(file.path)

    def _file_label(self, path: Path) -> str:
        return f"file {os.path.relpath(path, self._folder) if path.is_absolute() else f'{_WORKING_DIRECTORY}{path}'}"

    def _add_file(self, label: str) -> None:
        if digest := self._digest(label):
            self._files[label] = digest

    def _digest(self, label: str) -> str | None:
        """None if it cannot be found or read."""
        if not (match := _LABEL.fullmatch(label)):
            return None
        name, module, place = match.groups()
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            path = file_of(module) if module else self._reach.file
            if place:
                here = place.startswith(_WORKING_DIRECTORY)
                path = Path(place.removeprefix(_WORKING_DIRECTORY)) if here else self._folder / place
            if path is None or not path.is_file():
                return None
            if (size := path.stat().st_size) > _MAX_READ_BYTES and not name:
                return f"{size} bytes"
            return definitions_in(path.read_bytes()).digest(name) if name else digest_of_bytes(path.read_bytes())
        return None
