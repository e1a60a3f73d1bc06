"""What a benchmark file is made of: `Case`, `cases`, `axes` and `skip`."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NoReturn, TypeVar

from kgauge.errors import InputError, KgaugeError
from kgauge.verify.tolerances import CheckOption, refuse_bad_check

F = TypeVar("F", bound=Callable[..., Any])
Point = dict[str, Any]
_SWEEPS = "__kgauge_sweeps__"


@dataclass(frozen=True)
class Case:
    """Callables that do the same job on the same arguments. The first is the baseline."""

    entries: Mapping[str, Callable[..., Any]] | Callable[..., Any]
    args: Sequence[Any] = ()
    _: KW_ONLY
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    nbytes: float | None = None
    flops: float | None = None
    setup: Callable[..., Any] | None = None
    check: CheckOption = None

    def __post_init__(self) -> None:
        named = isinstance(self.entries, Mapping) and self.entries and all(map(callable, self.entries.values()))
        if not (named or callable(self.entries)):
            raise InputError(
                f"A benchmark must return a callable, a dict of callables or a kg.Case, not {self.entries!r:.80}."
            )
        if not isinstance(self.args, tuple | list):
            raise InputError(f"A case's args must be a tuple, not a {type(self.args).__name__}. Write args=(x,).")
        refuse_bad_check(self.check)

    def _named(self) -> dict[str, Callable[..., Any]]:
        if isinstance(self.entries, Mapping):
            return {str(name): entry for name, entry in self.entries.items()}
        return {getattr(self.entries, "__name__", type(self.entries).__name__): self.entries}


class Skipped(KgaugeError):
    """Raised by `skip`."""


def skip(reason: str) -> NoReturn:
    """Leave the current row of a benchmark out."""
    raise Skipped(reason)


def cases(points: Iterable[Mapping[str, Any]]) -> Callable[[F], F]:
    """Run a benchmark once for each of these combinations of keyword arguments."""
    listed = list(points)
    if not listed or not all(isinstance(point, Mapping) for point in listed):
        raise InputError("kg.cases takes a list of dicts, and at least one.")
    return _sweeping([[dict(point) for point in listed]])


def axes(**values: Iterable[Any]) -> Callable[[F], F]:
    """Run a benchmark for every combination of these values, crossed with its other axes and cases."""
    sweeps = []
    for name, given in values.items():
        listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
        if not listed:
            raise InputError(f"The axis {name} must be a list of one or more values, but is {given!r}.")
        sweeps.append([{name: value} for value in listed])
    return _sweeping(sweeps)


def _sweeping(sweeps: list[list[Point]]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        combined = [*sweeps, *_sweeps_of(function)]
        names = [name for sweep in combined for name in {name for point in sweep for name in point}]
        if repeated := {name for name in names if names.count(name) > 1}:
            benchmark = getattr(function, "__name__", "A benchmark")
            raise InputError(f"{benchmark} sweeps {', '.join(sorted(repeated))} twice. Keep one of them.")
        setattr(function, _SWEEPS, combined)
        return function

    return decorate


def _sweeps_of(function: Callable[..., Any]) -> list[list[Point]]:
    """A wrapper has those of the function inside it. A value that a partial fixes is not swept."""
    if hasattr(function, _SWEEPS):
        return list(getattr(function, _SWEEPS))
    if not isinstance(function, functools.partial):
        return _sweeps_of(function.__wrapped__) if hasattr(function, "__wrapped__") else []
    sweeps = []
    for sweep in _sweeps_of(function.func):
        points = [{n: v for n, v in point.items() if n not in function.keywords} for point in sweep]
        sweeps += [points] * any(points)
    return sweeps


def points_of(function: Callable[..., Any]) -> Iterator[Point]:
    for parts in itertools.product(*_sweeps_of(function)):
        yield {name: value for part in parts for name, value in part.items()}
