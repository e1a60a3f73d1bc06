"""Notes which Python code a call executes and which files it opens, on the thread that makes it."""

import builtins
import contextlib
import importlib.util
import io
import os
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

_here = threading.local()
_lock = threading.Lock()
_replaced: list[tuple[Any, Any]] = []  # one for each thread that is recording


class CallRecording:
    def __init__(self) -> None:
        self.executed: dict[int, tuple[CodeType, dict[str, Any]]] = {}  # with its globals
        self.imported: set[str] = set()  # by a name that was computed
        self.read: dict[str, dict[str, Any]] = {}  # with the globals of the first caller outside the standard library
        self.written: set[str] = set()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        outer, before = getattr(_here, "recordings", ()), sys.gettrace()
        # A debugger goes on working. A tracer in C would put itself back in this one's place.
        passed_on = before if isinstance(before, FunctionType | MethodType) else None

        def trace(frame: FrameType, event: str, argument: Any) -> Any:
            code = frame.f_code
            self.executed[id(code)] = code, frame.f_globals
            if code is _IMPORT_MODULE:
                with contextlib.suppress(ImportError, AttributeError):  # the call itself will say so
                    self.imported.add(importlib.util.resolve_name(frame.f_locals["name"], frame.f_locals["package"]))
            return passed_on and passed_on(frame, event, argument)

        with _opens_watched():
            _here.recordings = (*outer, self)
            sys.settrace(trace)
            try:
                yield
            finally:
                if sys.gettrace() is trace:
                    sys.settrace(before)
                _here.recordings = outer

    def note_open(self, path: str, mode: str, frame: FrameType | None) -> None:
        if set(mode) & set("wax+"):
            self.written.add(os.path.abspath(path))
            return
        while frame and (package := str(frame.f_globals.get("__name__")).partition(".")[0]) in sys.stdlib_module_names:
            if package in ("importlib", "linecache", "tokenize"):  # Python reading its own sources
                return
            frame = frame.f_back
        self.read[path] = frame.f_globals if frame else {}


_IMPORT_MODULE = importlib.import_module.__code__


@contextlib.contextmanager
def _opens_watched() -> Iterator[None]:
    """An audit hook would see more, but could never be taken out of the process again."""
    with _lock:
        _replaced.append(_replaced[0] if _replaced else (builtins.open, io.open))
        builtins.open, io.open = map(_watching, _replaced[0])
    try:
        yield
    finally:
        with _lock:
            originals = _replaced.pop()
            if not _replaced:
                builtins.open, io.open = originals


def _watching(real: Any) -> Any:
    def watched(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        opened = real(file, mode, *args, **kwargs)
        for recording in () if isinstance(file, int) else getattr(_here, "recordings", ()):
            recording.note_open(os.fsdecode(file), mode, sys._getframe(1))
        return opened

    return watched
