"""The ATen operators that pick elements by an index or a mask. Entries are called like those of `structural`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kgauge.errors import InputError
from kgauge.fusion.frontends.expressions import Expr
from kgauge.fusion.frontends.frontend import Refusal, Spec
from kgauge.fusion.frontends.torch.structural import asked, aten, axis_of, copied, narrowed, spec_like
from kgauge.fusion.frontends.traced import Traced
from kgauge.fusion.frontends.tracing import Tracer, laid_out_like
from kgauge.fusion.ir import views
from kgauge.fusion.ir.layout import Outside
from kgauge.runtime import dtypes


def _checked_index(index: Traced) -> Traced:
    if index._spec.dtype not in (dtypes.INT32, dtypes.INT64):
        raise Refusal("indexing by a mask", "The result's shape would depend on the values. Use where.")
    return index


def _at_zero(x: Any, indexes: Sequence[Any]) -> Any:
    return aten.index(x, [index if index is None else index * 0 for index in indexes])


def _index(trace: Tracer, x: Traced, indexes: Sequence[Traced | None], *, outside: Outside = Outside.WRAPS) -> Traced:
    given = [(axis, _checked_index(index)) for axis, index in enumerate(indexes) if index is not None]
    like, picked = asked(trace, _at_zero, x, indexes), [axis for axis, _ in given]
    inner = views.broadcast_shapes([index._spec.shape for _, index in given])
    kept = [axis for axis in range(len(x._spec.shape)) if axis not in picked]
    at = picked[0] if picked[-1] - picked[0] == len(picked) - 1 else 0  # indexes that lie apart come first
    shape = (*(x._spec.shape[axis] for axis in kept[:at]), *inner, *(x._spec.shape[axis] for axis in kept[at:]))
    trailing = (..., *[None] * (len(kept) - at))
    given = [(axis, trace.viewed(index, views.basic_index(index._spec.shape, trailing))) for axis, index in given]
    axes = [*kept[:at], *[None] * len(inner), *kept[at:]]
    return trace.gather(x, given, axes, laid_out_like(like, like.dtype, shape), outside)


def _as_vector(trace: Tracer, x: Traced) -> Traced:
    return x if x._spec.shape else trace.view(x, Spec(x._spec.dtype, (1,), (1,)), x._offset)


def _index_select(trace: Tracer, x: Traced, axis: int, index: Traced) -> Traced:
    if len(index._spec.shape) > 1 or (not x._spec.shape and math.prod(index._spec.shape) != 1):
        raise InputError(f"index_select cannot take an index of the shape {index._spec.shape} here.")
    picked = _index(
        trace, _as_vector(trace, x), [*[None] * axis_of(x, axis), _as_vector(trace, index)], outside=Outside.FAILS
    )
    picked = copied(trace, picked, memory_format=torch.contiguous_format)
    return picked if x._spec.shape else narrowed(trace, picked, 0, 0)


def _embedding(trace: Tracer, weight: Traced, index: Traced, *_: Any) -> Traced:
    if len(weight._spec.shape) != 2:
        raise InputError(f"An embedding's weight must be a matrix, but has the shape {weight._spec.shape}.")
    return copied(trace, _index(trace, weight, [index], outside=Outside.FAILS), memory_format=torch.contiguous_format)


def _gather(trace: Tracer, x: Traced, axis: int, index: Traced, *, sparse_grad: bool = False) -> Traced:
    source, picks, axis = _as_vector(trace, x), _as_vector(trace, _checked_index(index)), axis_of(x, axis)
    have, shape = source._spec.shape, picks._spec.shape
    if math.prod(shape) and (len(have) != len(shape) or any(n > have[a] for a, n in enumerate(shape) if a != axis)):
        raise InputError(f"An index of the shape {shape} cannot gather from the shape {have}.")
    spec = laid_out_like(None, x._spec.dtype, shape)
    if not math.prod(shape):
        return trace.empty(spec)
    picked = trace.gather(
        source, [(axis, picks)], [None if a == axis else a for a in range(len(shape))], spec, outside=Outside.FAILS
    )
    return picked if index._spec.shape else narrowed(trace, picked, 0, 0)


def _index_put(
    trace: Tracer, x: Traced, indexes: Sequence[Any], value: Traced, accumulate: bool = False, *_: Any
) -> Any:
    """Only `x[mask] = number`."""
    *skipped, mask = indexes
    if accumulate or any(skipped) or mask._spec.dtype != dtypes.BOOL or value._spec.shape:
        return NotImplemented
    rest = x._spec.shape[len(skipped) :]
    if mask._spec.shape != rest[: len(mask._spec.shape)]:
        raise InputError(f"A mask of the shape {mask._spec.shape} does not fit the shape {x._spec.shape}.")
    spread = views.basic_index(mask._spec.shape, (..., *[None] * (len(rest) - len(mask._spec.shape))))
    return trace.compute(Expr("where", trace.viewed(mask, spread), value, x), spec_like(trace, x))


INDEXING: dict[str, Callable[..., Any]] = {
    "index": _index,
    "_unsafe_index": _index,
    "index_select": _index_select,
    "embedding": _embedding,
    "gather": _gather,
    "index_put": _index_put,
    "_index_put_impl": _index_put,
}
