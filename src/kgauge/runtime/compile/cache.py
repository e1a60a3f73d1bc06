"""The compile cache, in memory and on disk. It is disposable: a bad entry is rebuilt."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from kgauge import settings
from kgauge.runtime.bounded import BoundedDict
from kgauge.storage.atomic import write_atomically

MAX_DISK_BYTES = 1 << 30
_DIGEST_BYTES, _LENGTH_BYTES = 32, 8

_log = logging.getLogger("kgauge")
_memory: BoundedDict[str, "Artifact"] = BoundedDict(256)


class Artifact(NamedTuple):
    code: bytes
    notes: dict[str, Any]  # JSON data that goes with the code


def cache_key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()


def cached(key: str, build: Callable[[], Artifact]) -> Artifact:
    """The artifact under `key`, built if neither memory nor the disk has it whole."""
    if (artifact := _memory.get(key)) is not None:
        return artifact
    path = settings.cache_dir() / "kernels" / key
    artifact = _read(path)
    if artifact is None:
        artifact = build()
        _write(path, artifact)
    return _memory.put(key, artifact)


def _read(path: Path) -> Artifact | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    digest, body = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if hashlib.sha256(body).digest() != digest:
        return None
    end = _LENGTH_BYTES + int.from_bytes(body[:_LENGTH_BYTES], "little")
    return Artifact(body[end:], json.loads(body[_LENGTH_BYTES:end]))


def _write(path: Path, artifact: Artifact) -> None:
    notes = json.dumps(artifact.notes).encode()
    body = len(notes).to_bytes(_LENGTH_BYTES, "little") + notes + artifact.code
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(body).digest() + body, durable=False)
    except OSError as error:
        _log.warning("Cannot write the compile cache (%s). Set KGAUGE_CACHE_DIR to a writable directory.", error)
        return
    if path.name.startswith("00"):  # one write in 256 pays for the listing
        prune(path.parent, MAX_DISK_BYTES)


def prune(directory: Path, max_bytes: int) -> None:
    """Delete the oldest entries until the rest fit."""
    with contextlib.suppress(OSError):  # another process may be pruning too
        total = 0
        for status, path in sorted(((p.stat(), p) for p in directory.iterdir()), key=lambda e: -e[0].st_mtime):
            total += status.st_size
            if total > max_bytes:
                path.unlink()
