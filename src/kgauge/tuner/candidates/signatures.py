"""Reads a call's exact signature, quickly. A stored hit is this and one look-up."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from kgauge.runtime.arrays.libraries import library_of, view_of
from kgauge.runtime.arrays.nested import held_leaves, holds_array, is_visible
from kgauge.tuner.candidates.arguments import by_name
from kgauge.tuner.candidates.keys import VECTOR_BYTES, KeyRule, is_setting
from kgauge.tuner.candidates.tunables import Args, Kwargs, Tunable
from kgauge.tuner.values import text_of

Reader = Callable[[Args, Kwargs], Hashable | None]
"""Gives None for a call whose arguments have other types or names than those that it was made for."""

_ARRAY_READS = {
    "torch": f"@.dtype, @.SIZES if @.is_contiguous() else (@.shape, @.stride()), @.data_ptr() % {VECTOR_BYTES}",
    "cupy": f"@.dtype, @.SIZES if @.flags.c_contiguous else (@.shape, @.strides), @.data.ptr % {VECTOR_BYTES}",
    "numpy": "@.dtype, @.shape, @.strides",
}
_DEVICE_READS = {"torch": "@.get_device()", "cupy": "@.data.device_id"}


def pattern_of(args: Args, kwargs: Kwargs) -> Hashable:
    return (*map(type, args), *kwargs, *map(type, kwargs.values()))


def _nested(value: Any, keep: Callable[[type], bool]) -> Hashable:
    parts: list[Hashable] = []
    for path, leaf in held_leaves(value):
        if is_visible(leaf):
            view = view_of(leaf)
            parts.append((path, *view[1:5], 0 if isinstance(leaf, np.ndarray) else view.pointer % VECTOR_BYTES))
        elif library_of(leaf) is not None:
            parts.append((path, getattr(leaf, "shape", None)))
        elif keep(type(leaf)):
            parts.append((path, text_of(leaf)))
    return tuple(parts)


def _of_key(value: Any) -> Hashable:
    items = tuple(value.values()) if type(value) is dict else value if type(value) is tuple else (value,)
    return items if all(type(item) is int for item in items) else _nested(value, bool)


def _never(kind: type) -> bool:
    return False


def make_reader(tunable: Tunable, rule: KeyRule, args: Args, kwargs: Kwargs, *, inline: bool = True) -> Reader:
    """Straight-line code for these types. Names and types reach it as values, never as text."""
    scope: dict[str, Any] = {"nested": _nested, "of_key": _of_key, "rule": rule, "pattern": object()}
    every_setting = (rule.names is None and rule.function is None) or tunable.depends_on_arguments
    fetches = ["".join(f"v{at}, " for at in range(len(args))) + "= args"] if args else []
    guards, reads = ["True"], ["pattern", *["of_key(rule.call(args, kwargs))"] * bool(rule.function)]
    found_gpu = False
    names = [*by_name(tunable.names, args, {}), *kwargs]
    for at, (name, value) in enumerate(zip(names, (*args, *kwargs.values()), strict=True)):
        keep = bool if name in rule.reads else is_setting if every_setting else _never
        scope |= {f"name{at}": name, f"type{at}": type(value), f"keep{at}": keep}
        fetches += [f"v{at} = kwargs.get(name{at}, pattern)"] * (at >= len(args))
        guards.append(f"type(v{at}) is type{at}")
        if name in tunable.launch_keywords:
            continue
        library = library_of(value)
        if library and library.name in _ARRAY_READS and inline:
            read = _ARRAY_READS[library.name].replace("SIZES", "ndim" if keep is _never else "shape")
            if not found_gpu and library.name in _DEVICE_READS:  # the first GPU array chooses the card
                read, found_gpu = (
                    f"{read}, {_DEVICE_READS[library.name]}",
                    is_visible(value) and view_of(value).device >= 0,
                )
            reads.append(read.replace("@", f"v{at}"))
        elif library or isinstance(value, tuple | list | dict) or holds_array(type(value)):
            reads.append(f"nested(v{at}, keep{at})")
        elif keep(type(value)):
            reads.append(f"v{at}" if is_setting(type(value)) else f"nested(v{at}, keep{at})")
    lines = [
        "def read(args, kwargs):",
        f"    if len(args) == {len(args)} and len(kwargs) == {len(kwargs)}:",
        *(f"        {fetch}" for fetch in fetches),
        f"        if {' and '.join(guards)}:",
        f"            return ({', '.join(reads)},)",
    ]
    exec("\n".join(lines), scope)
    return scope["read"]  # type: ignore[no-any-return]
