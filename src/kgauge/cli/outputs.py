"""Where `bench` and `rounds` put their files, and how they end early without losing rows."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from kgauge.errors import InputError
from kgauge.storage.atomic import check_writable, write_output

STDOUT = Path("-")


class Outputs:
    """The path "-" is standard output, which then carries nothing else."""

    def __init__(self, source: Path, *paths: Path | None) -> None:
        given = [path for path in paths if path is not None]
        check_writable(*(path for path in given if path != STDOUT))
        if len({path.resolve() for path in (source, *given)}) <= len(given):
            raise InputError("Each output needs a path of its own, which is not the benchmark file's.")
        self._stdout, self._piped = sys.stdout, STDOUT in given

    def keeping_stdout_clean(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.redirect_stdout(sys.stderr) if self._piped else contextlib.nullcontext()

    def write(self, path: Path, text: str) -> None:
        if path == STDOUT:
            self._stdout.write(text)
        else:
            write_output(path, text.encode(errors="replace"))


@contextlib.contextmanager
def termination_as_interrupt() -> Iterator[None]:
    """A CI job that runs out of time gets SIGTERM, and should keep its rows as after Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
