"""A search space. A point of it is one index into each parameter's values."""

import functools
import itertools
import math
import operator
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from kgauge.errors import InputError
from kgauge.tuner.values import Config, digest_of, label_of, plain, text_of

Point = tuple[int, ...]
SpaceLike = Mapping[str, Iterable[Any]] | Iterable[Any]
Constraint = Callable[[Config], object]

MAX_LISTED = 200_000
"""Up to this many combinations are visited one by one. A larger space is sampled, with this many draws at most."""

_ABSENT = "(absent)"  # stands for a parameter that only some listed configs have


class Axis:
    """One parameter's values. A `range` is never listed."""

    def __init__(self, name: object, given: Any) -> None:
        if not isinstance(name, str):
            raise InputError(f"A parameter's name must be a string, but is {name!r}.")
        if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
            raise InputError(f"The values of {name} must be a list, but are {given!r:.80}. Write {name}=[...].")
        self.name, self._indexes = name, dict[str, int]()
        self.values: Sequence[Any] = given if isinstance(given, range) and len(given) > 1000 else self._distinct(given)
        if not self.values:
            raise InputError(f"The parameter {name} has no values. Give it at least one.")

    def _distinct(self, given: Iterable[Any]) -> list[Any]:
        values: list[Any] = []
        for count, value in enumerate(sorted(given, key=text_of) if isinstance(given, set | frozenset) else given):
            if count == MAX_LISTED:
                raise InputError(f"{self.name} has over {MAX_LISTED:,} values. Use fewer, or a range.")
            index = self._indexes.setdefault(text_of(value), len(values))
            if index == len(values):
                values.append(value)
            elif callable(value) and value != values[index]:
                raise InputError(f"Two values of {self.name} are both called {plain(value)}. Give each its own name.")
        return values

    def index_of(self, value: Any) -> int | None:
        if isinstance(self.values, range):
            return self.values.index(value) if type(value := plain(value)) is int and value in self.values else None
        return self._indexes.get(text_of(value))

    def describe(self) -> Any:
        return repr(self.values) if isinstance(self.values, range) else sorted(self._indexes)


class Space:
    """All combinations of a mapping's values, or a list of configs; and a default, which may lie outside them."""

    def __init__(self, given: SpaceLike, default: Mapping[str, Any] | None = None) -> None:
        if default is not None and not isinstance(default, Mapping):
            raise InputError(f"default must be a config, such as {{'BLOCK': 64}}, but is {default!r:.80}.")
        self._listed: dict[Point, None] | None = None
        if isinstance(given, Mapping):
            self._cross(given, default or {})
        else:
            self._list(given, default)
        self._names, self._values = [axis.name for axis in self.axes], [axis.values for axis in self.axes]

    def _cross(self, given: Mapping[str, Any], default: Mapping[str, Any]) -> None:
        self.axes = [Axis(name, values) for name, values in given.items()]
        self._extents = [len(axis.values) for axis in self.axes]
        self._places = list(
            zip(itertools.accumulate(self._extents, operator.mul, initial=1), self._extents, strict=False)
        )
        self._described: Any = {axis.name: axis.describe() for axis in self.axes}
        if unknown := [name for name in default if name not in given]:
            raise InputError(f"The default sets {unknown[0]!r}, which is not in the space. It has: {', '.join(given)}.")
        for at, axis in enumerate(self.axes):
            if axis.name in default and axis.index_of(default[axis.name]) is None:
                self.axes[at] = Axis(axis.name, itertools.chain(axis.values, [default[axis.name]]))
        self.default: Point = tuple(a.index_of(default.get(a.name, a.values[0])) or 0 for a in self.axes)

    def _list(self, given: Iterable[Any], default: Mapping[str, Any] | None) -> None:
        configs = list(itertools.islice(given, MAX_LISTED + 1)) if isinstance(given, Iterable) else []
        if not configs or not all(isinstance(config, Mapping) for config in configs):
            raise InputError("A space maps each parameter to a list of values, or is a list of one or more dicts.")
        if len(configs) > MAX_LISTED:
            raise InputError(f"The space lists over {MAX_LISTED:,} configs. Give a dict of values and a constraint.")
        self._described = sorted({text_of(config) for config in configs})
        if default is not None:  # it may name just enough to single out a listed config
            agrees = (c for c in configs if all(text_of(c.get(n, _ABSENT)) == text_of(v) for n, v in default.items()))
            configs.insert(0, default if default in configs else next(agrees, default))
        names = dict.fromkeys(name for config in configs for name in config)
        self.axes = [Axis(name, [config.get(name, _ABSENT) for config in configs]) for name in names]
        points = (tuple(axis.index_of(c.get(axis.name, _ABSENT)) or 0 for axis in self.axes) for c in configs)
        self._listed = dict.fromkeys(points)
        self.default = next(iter(self._listed))

    @property
    def size(self) -> int:
        return math.prod(self._extents) if self._listed is None else len(self._listed)

    @functools.cached_property
    def digest(self) -> str:
        """The same whatever the order of parameters, values or configs."""
        return digest_of(self._described)

    def __contains__(self, point: Point) -> bool:
        if self._listed is not None:
            return point in self._listed
        return point == self.default or all(map(int.__lt__, point, self._extents))

    def config(self, point: Point) -> Config:
        config = dict(zip(self._names, map(operator.getitem, self._values, point), strict=True))
        if self._listed is None:
            return config
        return {name: value for name, value in config.items() if not (isinstance(value, str) and value == _ABSENT)}

    def find(self, config: Mapping[str, Any]) -> Point | None:
        """The point that has these values, or their written form."""
        indexes = [axis.index_of(config.get(axis.name, _ABSENT)) for axis in self.axes]
        point = tuple(index for index in indexes if index is not None)
        whole = len(point) == len(indexes) and config.keys() <= {axis.name for axis in self.axes}
        return point if whole and point in self else None

    def in_order(self) -> Iterator[Point]:
        """The default, then the others: all of them, or a fixed sample of a space that is too large."""
        rest = self._every() if self.size <= MAX_LISTED else self.shuffled(random.Random(0))
        return itertools.chain([self.default], (point for point in rest if point != self.default))

    def shuffled(self, rng: random.Random) -> Iterator[Point]:
        """Each point once; or, in a space that is too large, random draws."""
        if self._listed is not None:
            return iter(rng.sample(list(self._listed), self.size))
        ranks = _permutation(self.size, rng) if self.size <= MAX_LISTED else None
        return map(self._at, ranks or (rng.randrange(self.size) for _ in range(MAX_LISTED)))

    def _every(self) -> Iterable[Point]:
        return itertools.product(*map(range, self._extents)) if self._listed is None else self._listed

    def _at(self, rank: int) -> Point:
        return tuple([rank // place % extent for place, extent in self._places])


def _permutation(size: int, rng: random.Random) -> Iterator[int]:
    """A Fisher–Yates shuffle that pays only for what is drawn."""
    moved: dict[int, int] = {}
    for left in range(size - 1, -1, -1):
        at = rng.randrange(left + 1)
        yield moved.get(at, at)
        moved[at] = moved.pop(left, left)


def first_allowed(space: Space, constraint: Constraint | None) -> Config:
    """The default, or the first config that the constraint allows if it forbids the default."""
    for point in space.in_order():
        if constraint is None or constraint(space.config(point)):
            return space.config(point)
    sampled = "" if space.size <= MAX_LISTED else f" among {MAX_LISTED:,} random ones"
    raise InputError(
        f"The constraint allows no config{sampled}, not even the default ({label_of(space.config(space.default))}). "
        "Loosen it, or pass a default that it allows."
    )
