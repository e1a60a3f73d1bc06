"""A stored result, and the JSON file that holds some."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from kgauge.storage.formats import Format
from kgauge.tuner.trials import TuneResult
from kgauge.tuner.values import Config, digest_of, plain, text_of

TUNING = Format("kgauge-tuning", 1, "Export it again, or delete it.", max_bytes=256 << 20, indent=2)
_ALTERNATIVES = 7


@dataclasses.dataclass(frozen=True, kw_only=True)
class Key:
    name: str
    version: str | None = None  # the user's word, which replaces the next two
    source: str | None = None
    compiler: str | None = None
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
class _Choice:
    config: Config
    alternatives: list[Config]  # the next best, for a call that the winner is not valid for
    median_us: Annotated[float, msgspec.Meta(ge=0, le=1e300)]
    timer: str
    speedup_over_default: float | None = None
    depends_on: dict[str, str] = dataclasses.field(default_factory=dict)  # the user's files, beyond the key's source


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry(_Choice):
    key: Key


@dataclasses.dataclass(frozen=True, kw_only=True)
class _StoredEntry(_Choice, Key):
    """In a file, the key's fields stand beside the others."""

    def entry(self) -> Entry:
        key, choice = ({f.name: getattr(self, f.name) for f in dataclasses.fields(kind)} for kind in (Key, _Choice))
        return Entry(key=Key(**key), **choice)


class _StoredEntries(msgspec.Struct):
    entries: list[_StoredEntry]


def entry_of(key: Key, result: TuneResult) -> Entry:
    others = sorted(
        (t for t in result.trials if t.median_us and t.config is not result.best), key=lambda t: t.median_us or 0
    )
    speedup = round(result.over_default.speedup, 4) if result.over_default else None
    if text_of(result.trials[0].config) == text_of(result.best):
        speedup = 1.0
    alternatives = [plain(trial.config) for trial in others if text_of(trial.config) != text_of(result.best)]
    depends_on = {} if key.source is None else dict(sorted((result._depends_on or {}).items()))
    median_us = round(result.median_us, 4)
    return Entry(
        plain(result.best), alternatives[:_ALTERNATIVES], median_us, result.timer, speedup, depends_on, key=key
    )


def distance(these: Mapping[str, Any], those: Mapping[str, Any]) -> float:
    """How many doublings lie between two keys; infinite if anything but a size differs."""
    if these.keys() != those.keys():
        return math.inf
    pairs = [(these[name], those[name]) for name in these if text_of(these[name]) != text_of(those[name])]
    if not all(type(size) is int and size >= 0 for pair in pairs for size in pair):
        return math.inf
    return sum(abs(math.log2(max(a, 0.5)) - math.log2(max(b, 0.5))) for a, b in pairs)


def entry_to_json(entry: Entry) -> dict[str, Any]:
    fields = vars(entry.key) | {field.name: getattr(entry, field.name) for field in dataclasses.fields(_Choice)}
    return {name: value for name, value in fields.items() if value or name != "depends_on"}


def entry_from_json(data: Any) -> Entry:
    return msgspec.convert(data, _StoredEntry).entry()


def in_order(entries: Iterable[Entry]) -> list[Entry]:
    def place(entry: Entry) -> tuple[Any, ...]:
        sizes = [(name, size if type(size) is int else 0, text_of(size)) for name, size in entry.key.key.items()]
        return entry.key.name, entry.key.gpu, entry.key.family, sizes

    return sorted(entries, key=place)


def dump_entries(entries: Iterable[Entry]) -> bytes:
    return TUNING.dumps(entries=list(map(entry_to_json, in_order(entries)))).encode()


def read_entries(path: Path) -> list[Entry]:
    """It raises FileNotFoundError as it is, and StoredDataError for any other fault."""
    return [stored.entry() for stored in TUNING.read(path, _StoredEntries).entries]
