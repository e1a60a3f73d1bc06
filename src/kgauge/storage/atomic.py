"""Atomic writes: a reader sees the old file or the new one, even if the writer is killed."""

import contextlib
import os
from pathlib import Path

from kgauge.errors import InputError


def write_atomically(path: str | os.PathLike[str], data: bytes, *, durable: bool = True) -> None:
    """Write beside `path`, then rename. Without `durable`, a power cut may still damage the file."""
    given = Path(path)
    if given.exists() and not given.is_file():  # such as /dev/stdout, which must not be replaced
        given.write_bytes(data)
        return
    target = given.resolve()
    beside = target.with_name(f".{target.name[:128]}.{os.urandom(8).hex()}.tmp")
    try:
        with open(beside, "xb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(beside, target)
    except BaseException:
        with contextlib.suppress(OSError):
            beside.unlink()
        raise


def write_output(path: Path, data: bytes) -> None:
    """For a path that the user gave."""
    try:
        write_atomically(path, data)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def check_writable(*paths: Path | None) -> None:
    """Refuse an output path before the run, not after it."""
    for path in paths:
        if path is None:
            continue
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a directory.")
        if not path.resolve().parent.is_dir():
            raise InputError(f"Cannot write {path}: its directory does not exist.")
        if not os.access(path if path.exists() else path.resolve().parent, os.W_OK):
            raise InputError(f"Cannot write {path}: permission denied.")
