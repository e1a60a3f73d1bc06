"""A stored result, and the JSON file that holds some."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kgauge.errors import StoredDataError
from kgauge.tuner.trials import TuneResult
from kgauge.tuner.values import Config, digest_of, plain, text_of

FORMAT, VERSION = "kgauge-tuning", 1
MAX_FILE_BYTES = 256 << 20
_ALTERNATIVES = 7


@dataclasses.dataclass(frozen=True)
class Key:
    name: str
    version: str | None  # the user's word, which replaces the next two
    source: str | None
    compiler: str | None
    space: str
    platform: str
    gpu: str
    arguments: dict[str, str]  # each array's dtype and layout
    key: dict[str, Any]  # sizes, after buckets

    @property
    def family(self) -> str:
        """The same for entries that differ only in their sizes."""
        return digest_of({**vars(self), "key": None})

    @property
    def digest(self) -> str:
        return digest_of(vars(self))


@dataclasses.dataclass(frozen=True)
class Entry:
    key: Key
    config: Config
    alternatives: list[Config]  # the next best, for a call that the winner is not valid for
    median_us: float
    speedup_over_default: float | None
    timer: str


def entry_of(key: Key, result: TuneResult) -> Entry:
    others = sorted(
        (t for t in result.trials if t.median_us and t.config is not result.best), key=lambda t: t.median_us or 0
    )
    speedup = round(result.over_default.speedup, 4) if result.over_default else None
    if speedup is None and result.trials[0].status == "ok":
        speedup = 1.0
    alternatives = [plain(trial.config) for trial in others if text_of(trial.config) != text_of(result.best)]
    return Entry(
        key, plain(result.best), alternatives[:_ALTERNATIVES], round(result.median_us, 4), speedup, result.timer
    )


def distance(these: Mapping[str, Any], those: Mapping[str, Any]) -> float:
    """How many doublings lie between two keys; infinite if anything but a size differs."""
    if these.keys() != those.keys():
        return math.inf
    pairs = [(these[name], those[name]) for name in these if text_of(these[name]) != text_of(those[name])]
    if not all(type(size) is int and size >= 0 for pair in pairs for size in pair):
        return math.inf
    return sum(abs(math.log2(max(a, 0.5)) - math.log2(max(b, 0.5))) for a, b in pairs)


_TEXT_OR_NULL, _NUMBER = (str, type(None)), (int, float)
_KEY_FIELDS: dict[str, Any] = dict.fromkeys(("name", "space", "platform", "gpu"), str)
_KEY_FIELDS |= dict.fromkeys(("version", "source", "compiler"), _TEXT_OR_NULL) | {"arguments": dict, "key": dict}
_FIELDS: dict[str, Any] = {"config": dict, "alternatives": list, "median_us": _NUMBER, "timer": str}
_FIELDS["speedup_over_default"] = (*_NUMBER, type(None))


def entry_to_json(entry: Entry) -> dict[str, Any]:
    return {**vars(entry.key), **{name: getattr(entry, name) for name in _FIELDS}}


def entry_from_json(data: Any) -> Entry:
    if not isinstance(data, dict):
        raise ValueError("it is not an object")
    for name, kinds in (_KEY_FIELDS | _FIELDS).items():
        if not isinstance(data.get(name), kinds):
            raise ValueError(f'its "{name}" is {json.dumps(data[name])[:40] if name in data else "missing"}')
    if not 0 <= data["median_us"] < math.inf:
        raise ValueError(f'its "median_us" is {data["median_us"]}')
    if not all(isinstance(config, dict) for config in data["alternatives"]):
        raise ValueError('its "alternatives" are not all configs')
    key: dict[str, Any] = {name: data.get(name) for name in _KEY_FIELDS}
    rest: dict[str, Any] = {name: data.get(name) for name in _FIELDS}
    return Entry(Key(**key), **rest)


def in_order(entries: Iterable[Entry]) -> list[Entry]:
    def place(entry: Entry) -> tuple[Any, ...]:
        sizes = [(name, size if type(size) is int else 0, text_of(size)) for name, size in entry.key.key.items()]
        return entry.key.name, entry.key.gpu, entry.key.family, sizes

    return sorted(entries, key=place)


def dump_entries(entries: Iterable[Entry]) -> bytes:
    document = {"format": FORMAT, "version": VERSION, "entries": list(map(entry_to_json, in_order(entries)))}
    return (json.dumps(document, indent=2) + "\n").encode()


def read_entries(path: Path) -> list[Entry]:
    """It raises FileNotFoundError as it is, and StoredDataError for any other fault."""

    def damaged(cause: str) -> StoredDataError:
        return StoredDataError(f"{path} is not a valid tuning file: {cause}. Export it again, or delete it.")

    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise damaged(f"it has over {MAX_FILE_BYTES >> 20} MiB")
        with open(path, "rb") as file:
            data = file.read() if path.is_file() else file.read(MAX_FILE_BYTES)  # a pipe has no size
        document = json.loads(data)  # which detects UTF-16 and a byte order mark
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(path) from None
    except OSError as error:
        raise StoredDataError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise damaged(f"it is not JSON ({error})") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT or type(document.get("version")) is not int:
        raise damaged(f'it lacks "format": "{FORMAT}" and a "version"')
    if document["version"] > VERSION:
        raise StoredDataError(
            f"{path} has format version {document['version']}, and this kgauge reads {VERSION}. Upgrade kgauge."
        )
    if not isinstance(document.get("entries"), list):
        raise damaged('it has no list of "entries"')
    entries = []
    for number, item in enumerate(document["entries"], 1):
        try:
            entries.append(entry_from_json(item))
        except ValueError as error:
            raise damaged(f"in entry {number}, {error}") from None
    return entries
