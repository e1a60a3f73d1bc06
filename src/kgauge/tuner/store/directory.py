"""Tuned entries on disk. Each has a file of its own, so writers never wait for each other, and a kill loses nothing."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from kgauge import settings
from kgauge.errors import InputError, StoredDataError
from kgauge.storage.atomic import remove_leftovers, write_atomically
from kgauge.tuner.store.entries import Entry, Key, dump_entries, read_entries

_log = logging.getLogger("kgauge")
_DIGEST = "[0-9a-f]" * 24
_FILES = f"{_DIGEST}/{_DIGEST}.json"


class Store:
    """`location` is a directory to read and write, or an exported file to read before the cache's directory."""

    def __init__(self, location: str | os.PathLike[str] | None = None) -> None:
        if not (location is None or isinstance(location, str | os.PathLike)):
            raise InputError(f"store must be the path of a file or a directory, but is {location!r:.80}.")
        self._directory: Path | None = None
        self._shipped: dict[str, Entry] = {}
        self._swept = False
        if location is None:
            return
        path = Path(location).expanduser().absolute()
        if path.is_dir() or (not path.exists() and path.suffix != ".json"):
            self._directory = path
            return
        try:
            self._shipped = {entry.key.digest: entry for entry in read_entries(path)}
        except FileNotFoundError:
            _log.warning("The tuning file %s does not exist yet. `kgauge tune export` writes it.", path)

    @property
    def directory(self) -> Path:
        return self._directory or settings.cache_dir() / "tuning"

    def _path(self, key: Key) -> Path:
        return self.directory / key.family / f"{key.digest}.json"

    def get(self, key: Key, is_current: Callable[[Entry], bool] = bool) -> Entry | None:
        if (shipped := self._shipped.get(key.digest)) and is_current(shipped):
            return shipped
        return next((entry for entry in _readable(self._path(key)) if entry.key == key and is_current(entry)), None)

    def relatives(self, key: Key) -> list[Entry]:
        """The entries that differ from `key` only in their sizes."""
        family = key.family
        shipped = [entry for entry in self._shipped.values() if entry.key.name == key.name]
        stored = [entry for path in sorted((self.directory / family).glob("*.json")) for entry in _readable(path)]
        return [entry for entry in shipped + stored if entry.key.family == family]

    def put(self, entry: Entry) -> None:
        """It raises StoredDataError rather than replace a file that it cannot read."""
        path = self._path(entry.key)
        with contextlib.suppress(FileNotFoundError):
            read_entries(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, dump_entries([entry]))
        except OSError as error:
            raise StoredDataError(f"Cannot write {path}: {error.strerror}. Set KGAUGE_CACHE_DIR.") from error
        if not self._swept:
            self._swept = True
            remove_leftovers(self.directory, _FILES)

    def files(self) -> Iterator[Path]:
        return self.directory.glob(_FILES)

    def entries(self) -> list[Entry]:
        return [entry for path in self.files() for entry in _readable(path)]

    def clear(self, name: str | None = None) -> int:
        """Delete the entries of one name, or all files, readable or not. It gives their number."""
        doomed = [path for path in self.files() if name is None or any(e.key.name == name for e in _readable(path))]
        unfinished = list(self.directory.glob("unfinished/*.jsonl")) if name is None else []
        for path in doomed + unfinished:
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise StoredDataError(f"Cannot delete {path}: {error.strerror}.") from error
        if name is None:
            remove_leftovers(self.directory, _FILES, older_than_s=0)
        return len(doomed)


def _readable(path: Path) -> list[Entry]:
    """One bad file must not stop a server, so it counts as a miss."""
    try:
        return read_entries(path)
    except FileNotFoundError:
        return []
    except StoredDataError as error:
        _log.warning("%s", error)
        return []
