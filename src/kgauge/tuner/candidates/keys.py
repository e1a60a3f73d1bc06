"""What of a call decides its stored entry: dtypes, layouts, and sizes, which may fall into buckets."""

import bisect
import enum
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kgauge.errors import InputError
from kgauge.runtime.arrays.libraries import library_of, view_of
from kgauge.runtime.arrays.nested import arrays_by_name, held_leaves, is_visible
from kgauge.runtime.arrays.view import ArrayView
from kgauge.tuner.candidates.arguments import keywords_for
from kgauge.tuner.candidates.tunables import Args, Kwargs, Tunable
from kgauge.tuner.values import plain

VECTOR_BYTES = 16  # compilers specialise on this alignment, and a kernel that assumes it crashes without it
POWERS_OF_TWO = "pow2"


def layout_of(view: ArrayView) -> str:
    """The dtype, and how the strides go, whatever the sizes are."""
    axes = [(stride, axis, n) for axis, (n, stride) in enumerate(zip(view.shape, view.strides, strict=True)) if n > 1]
    moving = sorted((entry for entry in axes if entry[0]), key=lambda entry: abs(entry[0]))
    words, step = [], 1
    if (order := [axis for _, axis, _ in reversed(moving)]) != sorted(order):
        words.append(f"order({','.join(map(str, order))})")
    for stride, axis, n in moving:
        words += [f"reversed({axis})"] * (stride < 0) + [f"gaps({axis})"] * (abs(stride) != step)
        step = abs(stride) * n
    words += [f"broadcast({axis})" for stride, axis, _ in axes if not stride]
    return " ".join([view.dtype.name, f"{len(view.shape)}d", *(words if words and view.size else ["contiguous"])])


def describe_array(array: Any) -> str:
    view = view_of(array)
    # Reading a NumPy array's address takes longer than a whole stored hit may, and those never reach a GPU.
    unaligned = view.pointer % VECTOR_BYTES and not isinstance(array, np.ndarray)
    return layout_of(view) + " unaligned" * bool(unaligned)


def is_setting(kind: type) -> bool:
    """Whether values of this type are in a key that the user has not spelt out. Floats are data, not shapes."""
    settings = int | str | enum.Enum | np.integer | np.bool_ | np.dtype | type
    return issubclass(kind, settings) or kind.__name__ == "dtype"


def _sizes(name: str, value: Any, keep: Callable[[type], bool]) -> Iterator[tuple[str, Any]]:
    for path, leaf in held_leaves(value, name):
        if library_of(leaf) is not None:
            shape = view_of(leaf).shape if is_visible(leaf) else getattr(leaf, "shape", ())
            yield from ((f"{path}.shape[{axis}]", int(n)) for axis, n in enumerate(shape))
        elif keep(type(leaf)):
            yield path, plain(leaf)


def all_sizes(named: Mapping[str, Any]) -> dict[str, Any]:
    return {path: size for name, value in named.items() for path, size in _sizes(name, value, is_setting)}


def argument_of(path: str) -> str:
    return path.partition(".")[0].partition("[")[0]


class Bucketing(NamedTuple):
    names: tuple[str, ...]  # sizes that are one and the same dimension; empty for every size in the key
    edges: tuple[int, ...] | None  # None for powers of two

    def bucket(self, size: int) -> int:
        """The next edge at or above `size`, or the last one."""
        if self.edges is None:
            return size if size < 1 else 1 << (size - 1).bit_length()
        return self.edges[min(bisect.bisect_left(self.edges, size), len(self.edges) - 1)]

    def all_buckets(self, size: int) -> tuple[int, ...]:
        return self.edges or tuple(1 << power for power in range(self.bucket(size).bit_length()))


def _bucketing(names: Any, edges: Any) -> Bucketing:
    names = (names,) if isinstance(names, str) else names
    if not isinstance(names, tuple) or not all(isinstance(name, str) for name in names):
        raise InputError(f'A bucket is named like "M" or "x.shape[0]", or by a tuple of those, not {names!r:.80}.')
    if isinstance(edges, str) and edges == POWERS_OF_TWO:
        return Bucketing(names, None)
    listed = edges if isinstance(edges, list | tuple | range) else ()
    if not listed or not all(isinstance(edge, numbers.Integral) and int(edge) > 0 for edge in listed):
        raise InputError(f'Buckets are "{POWERS_OF_TWO}" or a list of sizes above 0, not {edges!r:.80}.')
    return Bucketing(names, tuple(sorted(set(map(int, listed)))))


class KeyRule:
    """`autotune`'s `key` and `buckets`."""

    def __init__(self, tunable: Tunable, key: Any, buckets: Any) -> None:
        self._tunable = tunable
        self.function = key if callable(key) else None
        self.names: Sequence[str] | None = (
            None if key is None or callable(key) else [key] if isinstance(key, str) else key
        )
        if self.names is not None and not (
            isinstance(self.names, list | tuple) and all(isinstance(n, str) for n in self.names)
        ):
            raise InputError(f"key must be a list of argument names, or a function of the arguments, not {key!r:.80}.")
        given = buckets.items() if isinstance(buckets, Mapping) else [] if buckets is None else [((), buckets)]
        self.bucketings = [_bucketing(names, edges) for names, edges in given]
        tied = [] if self.function else [name for bucketing in self.bucketings for name in bucketing.names]
        self.reads = {argument_of(name) for name in (*(self.names or ()), *tied)}
        if unknown := [name for name in sorted(self.reads) if not tunable.accepts(name)]:
            raise InputError(f"{tunable.name} has no argument {unknown[0]!r}. It has: {', '.join(tunable.names)}.")

    def call(self, args: Args, kwargs: Kwargs) -> Any:
        assert self.function is not None
        return self.function(*args, **(keywords_for(self.function, self._tunable.keywords(kwargs)) if kwargs else {}))

    def layouts(self, args: Args, kwargs: Kwargs) -> dict[str, str]:
        arrays = arrays_by_name(self._tunable.arguments(args, kwargs))
        return {name: describe_array(array) for name, array in arrays.items()}

    def sizes(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        """The key's values, before buckets."""
        if self.function:
            given = self.call(args, kwargs)
            named = given if isinstance(given, Mapping) else {"key": given}
            return {path: size for name, value in named.items() for path, size in _sizes(str(name), value, bool)}
        named = self._tunable.arguments(args, kwargs)
        if self.names is None:
            return all_sizes(named)
        known = {path: size for name in self.reads & named.keys() for path, size in _sizes(name, named[name], bool)}
        untied = [b.names[0] for b in self.bucketings if b.names and not any(map(self._is_listed, b.names))]
        for name in self.names:
            if argument_of(name) in named and name not in known and name not in named:
                raise InputError(f"The key names {name}, but the call has only: {', '.join(all_sizes(named))}.")
        return {path: known[path] for path in sorted(known) if self._is_listed(path) or path in untied}

    def _is_listed(self, path: str) -> bool:
        return self.names is not None and (path in self.names or argument_of(path) in self.names)

    def bucketed(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        sizes = self.sizes(args, kwargs)
        known = sizes if self.function else all_sizes(self._tunable.arguments(args, kwargs)) if self.bucketings else {}
        for bucketing in self.bucketings:
            if wrong := [name for name in bucketing.names if type(known.get(name)) is not int]:
                whole = ", ".join(name for name, size in known.items() if type(size) is int)
                raise InputError(f"buckets names {wrong[0]}, which is no size of this call. It has: {whole}.")
            for name in bucketing.names or list(sizes):
                if type(sizes.get(name)) is int:
                    sizes[name] = bucketing.bucket(sizes[name])
        return sizes
