"""How a config's values are written down, the same in every process."""

import enum
import hashlib
import json
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from kgauge.errors import InputError

Config = dict[str, Any]
_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode
_ADDRESS = re.compile(r"\b0x[0-9a-f]{6,}")


def plain(value: Any) -> Any:
    """`value` as JSON data. What JSON cannot hold, such as a dtype or a function, is known by its name."""
    if type(value) in (int, str):
        return value
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else repr(value)
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=text_of)
    if isinstance(name := getattr(value, "__qualname__", None), str):
        return name
    if _ADDRESS.search(name := repr(value)):
        raise InputError(
            f"{name:.80} cannot be part of a config or a key, since it has another name in every process. "
            "Give its class a __repr__, or use a string that stands for it."
        )
    return name


def text_of(value: Any) -> str:
    return str(value) if type(value) is int else _encode(plain(value))


def digest_of(value: Any) -> str:
    return hashlib.sha256(text_of(value).encode()).hexdigest()[:24]


def label_of(config: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in plain(config).items()) or "(no parameters)"
