"""The one walk over values that nest in tuples, lists and dicts."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from kgauge.errors import InputError
from kgauge.runtime.arrays.libraries import library_of, view_of

# Descriptors through which a kernel reaches an array: kg.TensorMap, and Triton's.
_HOLDERS = {"TensorMap": "_array", "TensorDescriptor": "base"}


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """What `value` holds, each with a path such as `w[0]`."""
    if isinstance(value, tuple | list | Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{path}[{key}]")
    else:
        yield path, value


def mapped(value: Any, function: Callable[[Any], Any], *, keep_types: bool = False) -> Any:
    """`value` with `function` applied to each leaf. Without `keep_types`, only named tuples keep their class."""
    if isinstance(value, Mapping):
        made = copy.copy(value) if keep_types and isinstance(value, dict) else {}
        for key, item in value.items():
            made[key] = mapped(item, function, keep_types=keep_types)
        return made
    if isinstance(value, tuple | list):
        kind = type(value) if keep_types else tuple if isinstance(value, tuple) else list
        return getattr(value, "_make", kind)([mapped(item, function, keep_types=keep_types) for item in value])
    return function(value)


def is_visible(value: Any) -> bool:
    """Whether `value` is an array whose memory kgauge can see. Others, such as sparse ones, are only passed along."""
    if isinstance(value, np.ndarray) and (value.dtype.kind in "SUMm" or value.dtype.names):
        return False
    try:
        return library_of(value) is not None and view_of(value) is not None
    except (InputError, RuntimeError):
        return False


def arrays_in(value: Any) -> list[Any]:
    """The visible arrays among the leaves."""
    return [leaf for _, leaf in leaves(value) if is_visible(leaf)]


def holds_array(kind: type) -> bool:
    return kind.__name__ in _HOLDERS


def held_leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """As `leaves`, with a descriptor's array in the descriptor's place."""
    for place, leaf in leaves(value, path):
        yield place, getattr(leaf, _HOLDERS[type(leaf).__name__], leaf) if holds_array(type(leaf)) else leaf


def arrays_by_name(named: Mapping[str, Any]) -> dict[str, Any]:
    return {path: leaf for name, value in named.items() for path, leaf in held_leaves(value, name) if is_visible(leaf)}
