"""A call's arguments, by name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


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
