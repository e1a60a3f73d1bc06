"""Versioned JSON files. A format is declared once, as types, and msgspec holds a file against them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kgauge.errors import StoredDataError

T = TypeVar("T")


@dataclass(frozen=True)
class Format:
    name: str
    version: int
    cure: str = "Write it again."  # what to do about a damaged file
    max_bytes: int = 1 << 30
    indent: int = 1

    def dumps(self, **fields: Any) -> str:
        """It is ASCII, so no shell's choice of encoding can change it."""
        return (
            json.dumps({"format": self.name, "version": self.version} | fields, indent=self.indent, default=str) + "\n"
        )

    def read(self, path: Path, schema: type[T]) -> T:
        """A file that is not there raises FileNotFoundError."""
        try:
            with open(path, "rb") as file:
                size = path.stat().st_size if path.is_file() else self.max_bytes  # a pipe has no size
                if size > self.max_bytes:
                    raise StoredDataError(
                        f"{path} is larger than {self.max_bytes >> 20} MiB, the limit for {self.name}."
                    )
                data = file.read(size)
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(path) from None
        except OSError as error:
            raise StoredDataError(f"Cannot read {path}: {error.strerror}.") from error
        return self.parse(data, str(path), schema)

    def parse(self, data: bytes | str, source: str, schema: type[T]) -> T:
        def damaged(cause: object) -> StoredDataError:
            return StoredDataError(
                f"{source} is not a valid {self.name.removeprefix('kgauge-')} file: {cause}. {self.cure}"
            )

        try:
            document = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise damaged(f"it is not JSON ({error})") from error
        match document:
            case {"format": self.name, "version": int(version)} if version > self.version:
                raise StoredDataError(
                    f"{source} has format version {version}, and this kgauge reads {self.version}. Upgrade kgauge."
                )
            case {"format": self.name, "version": int(version)} if version > 0:
                try:
                    return msgspec.convert(document, schema)
                except msgspec.ValidationError as error:
                    raise damaged(error) from error
        raise damaged(f'it lacks "format": "{self.name}" and a "version"')
