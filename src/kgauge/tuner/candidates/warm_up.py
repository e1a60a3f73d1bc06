"""Makes the arguments of every bucket from those of one call."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from kgauge.errors import InputError
from kgauge.runtime.arrays.libraries import library_of, view_of
from kgauge.runtime.arrays.view import dense_strides
from kgauge.tuner.candidates.keys import Bucketing, KeyRule, all_sizes
from kgauge.tuner.candidates.tunables import Args, Kwargs, Tunable

MAX_BUCKETS = 4096
_DIMENSION = re.compile(r"(\w+)(?:\.shape\[(\d+)\])?")


def resized(array: Any, axis: int, size: int) -> Any:
    """`array` with another extent along `axis`, and the same kind of layout. Its values repeat as needed."""
    library, view = library_of(array), view_of(array)
    assert library is not None
    have, before = view.shape[axis], (slice(None),) * axis
    order = sorted(range(len(view.shape)), key=lambda other: -abs(view.strides[other]))
    if size <= have and (order[0] == axis or size == have):
        return array[(*before, slice(size))]
    shape = (*view.shape[:axis], size, *view.shape[axis + 1 :])
    keeps_strides = order[0] == axis and have > 1 and min(view.strides) > 0
    made = library.allocate(
        shape, view.strides if keeps_strides else dense_strides(shape, order), view.dtype, view.device
    )
    filled = min(have, size)
    made[(*before, slice(filled))] = array[(*before, slice(filled))]
    while 0 < filled < size:
        step = min(filled, size - filled)
        made[(*before, slice(filled, filled + step))] = made[(*before, slice(step))]
        filled += step
    return made


def calls_for_all_buckets(tunable: Tunable, rule: KeyRule, args: Args, kwargs: Kwargs) -> Iterator[tuple[Args, Kwargs]]:
    named = tunable.arguments(args, kwargs)
    known, dimensions = all_sizes(named), list[Bucketing]()
    for bucketing in rule.bucketings:
        whole = [name for name, size in rule.sizes(args, kwargs).items() if type(size) is int]
        dimensions += [bucketing] if bucketing.names else [bucketing._replace(names=(name,)) for name in whole]
        vague = not bucketing.names and any(".shape[" in name for name in whole)
        if rule.function or vague or not all(_DIMENSION.fullmatch(name) for d in dimensions for name in d.names):
            raise InputError(
                f"To tune all buckets of {tunable.name}, kgauge must know which sizes change together. "
                'Name them, as in buckets={("x.shape[0]", "out.shape[0]", "rows"): "pow2"}.'
            )
    choices = [_sizes_to_tune(tunable.name, dimension, known) for dimension in dimensions]
    if math.prod(map(len, choices)) > MAX_BUCKETS:
        raise InputError(f"{tunable.name} has over {MAX_BUCKETS} combinations of buckets. List fewer.")
    for sizes in itertools.product(*choices) if choices else ():
        values = dict(named)
        for dimension, size in zip(dimensions, sizes, strict=True):
            for name, axis in (match.groups() for path in dimension.names if (match := _DIMENSION.fullmatch(path))):
                values[name] = size if axis is None else resized(values[name], int(axis), size)
        yield tuple(values.values())[: len(args)], {name: values.get(name, value) for name, value in kwargs.items()}


def _sizes_to_tune(owner: str, dimension: Bucketing, known: dict[str, Any]) -> list[int]:
    sizes = {known[name] for name in dimension.names}
    if len(sizes) > 1 or min(sizes) < 1:
        raise InputError(f"In a warm-up call of {owner}, {', '.join(dimension.names)} must be equal, and above 0.")
    size = sizes.pop()
    buckets = dimension.all_buckets(size)
    if any(".shape[" in name for name in dimension.names):
        return list(buckets)
    if buckets[-1] > dimension.bucket(size):  # a larger number alone would send the kernel past its arrays' ends
        raise InputError(
            f"{owner} cannot be tuned for {dimension.names[0]}={buckets[-1]} on the arrays of a call with {size}. "
            f'Warm up with the largest size, or use buckets={{("{dimension.names[0]}", "x.shape[0]"): ...}}.'
        )
    return [min(bucket, size) for bucket in buckets]
