"""What a function reads from outside its arguments. A trace freezes those values, so every call checks them."""

import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kgauge.bytecode import UNASSIGNED, cell_content, cells, nested_codes, operands
from kgauge.errors import FuseError
from kgauge.fusion.frontends.symbols import Symbol, is_number
from kgauge.fusion.frontends.traced import Traced
from kgauge.fusion.frontends.tracing import CLOSED_OVER
from kgauge.runtime.arrays.libraries import library_of

# Their functions and constants do not change under a running program.
_FIXED_PACKAGES = {"torch", "numpy", "cupy", "ml_dtypes", "kgauge", *sys.stdlib_module_names} - {"__main__"}
_MAX_ITEMS, _MAX_DEPTH = 256, 8


class Guard(NamedTuple):
    read: Callable[[Any], Any]
    key: Any
    value: Any

    def holds(self) -> bool:
        try:
            now = self.read(self.key)
        except (LookupError, ValueError, AttributeError):
            return False
        return now is self.value or (is_number(now) and repr(now) == repr(self.value))


class _Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    constants: frozenset[Any]


def find_guards(function: Callable[..., Any]) -> list[Guard]:
    """Follow closures, globals and the attributes that the code names. An array found on the way is refused."""
    guards: list[Guard] = []
    seen: set[tuple[int, _Names]] = set()
    pending: list[tuple[Any, _Names, str, int]] = [(function, _Names(*[frozenset()] * 3), "", 0)]
    while pending:
        value, names, path, depth = pending.pop()
        if isinstance(value, Traced | Symbol):  # kept from an earlier trace
            continue
        if library_of(value) is not None and not is_number(value):
            raise FuseError(f"Cannot fuse a function that reads {path}, {CLOSED_OVER[0]}. {CLOSED_OVER[1]}")
        if depth > _MAX_DEPTH or (id(value), names) in seen:
            continue
        seen.add((id(value), names))
        for label, child, guard, child_names in _reachable(value, names):
            guards += [guard] if guard else []
            pending.append((child, child_names, (path + label).lstrip("."), depth + 1))
    return guards


def _reachable(value: Any, names: _Names) -> Iterator[tuple[str, Any, Guard | None, _Names]]:
    def entries(mapping: Any, keys: Any, names: _Names, label: str) -> Iterator[tuple[str, Any, Guard | None, _Names]]:
        for key in [key for key in keys if key in mapping][:_MAX_ITEMS]:
            guard = None if _is_fixed(mapping[key]) else Guard(mapping.__getitem__, key, mapping[key])
            yield label.format(key), mapping[key], guard, names

    if isinstance(value, functools.partial):
        yield from (("", x, None, names) for x in (value.func, *value.args, *value.keywords.values()))
    elif isinstance(value, types.MethodType):
        yield "", value.__func__, None, names
        yield "", value.__self__, None, _merged(names, getattr(value.__func__, "__code__", None))
    elif isinstance(value, types.FunctionType):
        # It may be handed the caller's objects. A library's function matters only for what it wraps.
        own, is_users = _merged(names, value.__code__), not _is_fixed_package(value.__globals__.get("__name__"))
        if is_users:
            yield from entries(value.__globals__, _names_in(value.__code__).globals, own, ".{}")
            defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
            yield from (("a default argument", x, None, own) for x in defaults)
        for name, cell in cells(value):
            content = cell_content(cell)
            if content is not UNASSIGNED and not _is_fixed(content) and (is_users or callable(content)):
                yield f".{name}", content, Guard(cell_content, cell, content), own
    elif isinstance(value, dict):
        yield from entries(value, [key for key in names.constants if key in value] or list(value), names, "[{!r}]")
    elif isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        if isinstance(value, list):
            yield "", None, Guard(len, value, len(value)), names
        for index, item in enumerate(value[:_MAX_ITEMS]):
            yield f"[{index}]", item, Guard(value.__getitem__, index, item) if isinstance(value, list) else None, names
    elif not (is_number(value) or isinstance(value, str | bytes | None) or _is_fixed(value)):
        yield from _attributes(value, names)


def _attributes(value: Any, names: _Names) -> Iterator[tuple[str, Any, Guard | None, _Names]]:
    # Calling an object runs its __call__, which for a torch module is its forward.
    wanted = names.attributes | ({"__call__", "forward"} if callable(value) else set())
    for name in wanted:
        if isinstance(getattr(type(value), name, None), property):
            yield f".{name}", types.MethodType(getattr(type(value), name).fget, value), None, names
        elif (attribute := getattr(value, name, UNASSIGNED)) is not UNASSIGNED:
            unstable = attribute is not getattr(value, name) and not is_number(attribute)  # such as a bound method
            guard = None if unstable else Guard(functools.partial(getattr, value), name, attribute)
            yield f".{name}", attribute, guard, names


def _is_fixed(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and _is_fixed_package(value.__name__)


def _is_fixed_package(module: object) -> bool:
    return str(module).partition(".")[0] in _FIXED_PACKAGES


def _merged(names: _Names, code: types.CodeType | None) -> _Names:
    return names if code is None else _Names(*(a | b for a, b in zip(names, _names_in(code), strict=True)))


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> _Names:
    return _Names(
        frozenset(operands(code, "LOAD_GLOBAL", "LOAD_NAME")),
        frozenset(operands(code, "LOAD_ATTR", "LOAD_METHOD")),
        frozenset(x for inner in nested_codes(code) for x in inner.co_consts if isinstance(x, str)),
    )
