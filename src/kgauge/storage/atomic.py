"""Atomic writes: a reader sees the old file or the new one, even if the writer is killed."""

import contextlib
import glob
import os
import time
from pathlib import Path

from kgauge.errors import InputError

_ABANDONED_AFTER_S = 600  # no write takes so long, and the clocks of machines that share a disk are closer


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


def remove_leftovers(folder: Path, names: str = "*", older_than_s: float = _ABANDONED_AFTER_S) -> None:
    """Delete what killed writers have left beside the files that the glob `names` matches."""
    parent, _, name = names.rpartition("/")
    with contextlib.suppress(OSError):
        for path in folder.glob(os.path.join(parent, f".{name}.{'[0-9a-f]' * 16}.tmp")):
            with contextlib.suppress(OSError):  # another process may be at it too
                if time.time() - path.stat().st_mtime >= older_than_s:
                    path.unlink()


def write_output(path: Path, data: bytes) -> None:
    """For a path that the user gave."""
    try:
        write_atomically(path, data)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    remove_leftovers(path.resolve().parent, glob.escape(path.resolve().name[:128]))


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
