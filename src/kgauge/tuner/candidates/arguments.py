"""A call's arguments, by name."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kgauge.errors import InputError
from kgauge.runtime.arrays.libraries import library_of, view_of

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
# Descriptors through which a kernel reaches an array: kg.TensorMap, and Triton's.
_HOLDERS = {"TensorMap": "_array", "TensorDescriptor": "base"}


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # a built-in
        return []


def positional_names(function: Callable[..., Any]) -> list[str]:
    return [parameter.name for parameter in parameters_of(function) if parameter.kind in _POSITIONAL]


def takes_arguments(function: Callable[..., Any]) -> bool:
    """Whether a function of a config wants the call's arguments after it."""
    rest = parameters_of(function)[1:]
    return any(p.default is p.empty and p.kind != p.VAR_KEYWORD for p in rest)


def with_arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Callable[[Any], Any]:
    """As a function of a config alone. One that takes more gets `args`, and those of `kwargs` that it names."""
    if not takes_arguments(function):
        return function
    wanted = keywords_for(function, kwargs)
    return lambda config: function(config, *args, **wanted)


def keywords_for(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    parameters = parameters_of(function)
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        return dict(kwargs)
    return {parameter.name: kwargs[parameter.name] for parameter in parameters if parameter.name in kwargs}


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {names[at] if at < len(names) else f"arg{at}": value for at, value in enumerate(args)} | dict(kwargs)


def holds_array(kind: type) -> bool:
    return kind.__name__ in _HOLDERS


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What `value` holds, looking inside tuples, lists, dicts and descriptors, each with a path such as `w[0]`."""
    if isinstance(value, tuple | list | Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(f"{name}[{key}]", item)
    else:
        yield name, getattr(value, _HOLDERS[type(value).__name__], value) if holds_array(type(value)) else value


def is_visible(value: Any) -> bool:
    """Whether `value` is an array whose memory kgauge can see. Others, such as sparse ones, are only passed along."""
    if isinstance(value, np.ndarray) and (value.dtype.kind in "SUMm" or value.dtype.names):
        return False
    try:
        return library_of(value) is not None and view_of(value) is not None
    except (InputError, RuntimeError):
        return False


def arrays_by_name(named: Mapping[str, Any]) -> dict[str, Any]:
    return {path: leaf for name, value in named.items() for path, leaf in leaves(name, value) if is_visible(leaf)}


def select_arrays(option: str, chosen: Any, named: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays that an option such as `writes` lists: by name, by position, or as themselves."""
    names, known, selected = list(named), arrays_by_name(named), {}
    for at, item in enumerate(chosen if isinstance(chosen, tuple | list | set | frozenset) else [chosen]):
        if library_of(item) is not None:
            selected[next((name for name, array in known.items() if array is item), f"{option}[{at}]")] = item
            continue
        name = names[item] if type(item) is int and -len(names) <= item < len(names) else item
        if not isinstance(name, str) or name not in named:
            raise InputError(f"{option} names {item!r}, which is not an argument. The call has: {', '.join(names)}.")
        found = arrays_by_name({name: named[name]})
        if not found and named[name] is not None:
            raise InputError(f"{option} names {name}, which holds no array. The arrays are: {', '.join(known)}.")
        selected |= found
    return selected
