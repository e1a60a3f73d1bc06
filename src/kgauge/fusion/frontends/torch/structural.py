"""The ATen operators that make, copy and rearrange tensors, by name. Each entry takes the tracer, then the operator's
own parameters, with traced arrays for tensors.

Where an entry asks torch about miniatures, that is for the dtype, the layout and torch's own errors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kgauge.errors import InputError
from kgauge.fusion.frontends.expressions import Expr, Fixed, term
from kgauge.fusion.frontends.frontend import Spec
from kgauge.fusion.frontends.miniatures import ask
from kgauge.fusion.frontends.symbols import is_number
from kgauge.fusion.frontends.traced import Traced
from kgauge.fusion.frontends.tracing import Tracer, laid_out_like
from kgauge.fusion.ir import views
from kgauge.runtime import dtypes
from kgauge.runtime.arrays.torch import from_torch_dtype, to_torch_dtype

aten = torch.ops.aten


def asked(trace: Tracer, function: Callable[..., Any], *args: Any, **options: Any) -> Spec:
    return ask(trace.frontend, trace.device, function, args, options)


def require_float(x: Traced) -> None:
    if x._spec.dtype.kind != "f":
        raise InputError(f"It takes floats, not {x._spec.dtype}.")


def spec_like(trace: Tracer, x: Traced, **options: Any) -> Spec:
    return trace.result_of(aten.empty_like, [x], options)


def new_spec(trace: Tracer, shape: Sequence[int], like: Traced | None = None, **options: Any) -> Spec:
    if min(shape, default=0) < 0:
        raise InputError(f"The shape {tuple(shape)} has a negative extent.")
    trace.uses_shapes |= bool(shape)
    options = {"dtype": like and to_torch_dtype(like._spec.dtype)} | {k: v for k, v in options.items() if v is not None}
    small = asked(trace, aten.empty.memory_format, [min(n, 2) for n in shape], **options)
    return laid_out_like(small, small.dtype, tuple(shape))


def filled(trace: Tracer, spec: Spec, value: Any) -> Traced:
    if is_number(value):  # torch refuses one that does not fit
        asked(trace, aten.full, [1], value, dtype=to_torch_dtype(spec.dtype))
    return trace.compute(Expr("full", value), spec)


def narrowed(trace: Tracer, x: Traced, axis: int, part: slice | int) -> Traced:
    trace.uses_shapes = True
    return trace.viewed(x, views.narrow(x._spec.shape, axis, part))


def axis_of(x: Traced, axis: int) -> int:
    return views.normalise_axis(axis, max(len(x._spec.shape), 1))


def _full(trace: Tracer, shape: Sequence[int], value: Any, *, dtype: Any = None, **options: Any) -> Traced:
    dtype = dtype or to_torch_dtype(asked(trace, aten.full, [], value).dtype)
    return filled(trace, new_spec(trace, shape, dtype=dtype, **options), value)


def _empty_strided(
    trace: Tracer, shape: Sequence[int], strides: Sequence[int], like: Any = None, **options: Any
) -> Traced:
    return trace.empty(new_spec(trace, shape, like, **options)._replace(strides=tuple(strides)))


def copied(trace: Tracer, x: Traced, *, non_blocking: bool = False, **options: Any) -> Traced:
    return trace.compute(Expr("full", x), spec_like(trace, x, **options))


def _arange(trace: Tracer, *bounds: Any, dtype: Any = None, **options: Any) -> Traced:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    whole = all(isinstance(x, int) for x in (start, end, step))
    result = from_torch_dtype(dtype or (torch.int64 if whole else torch.get_default_dtype()))
    if result == dtypes.INT64:
        start, end, step = map(int, (start, end, step))
    if not step or not math.isfinite(start + end) or (end - start) * step < 0:
        raise InputError(f"There is no range from {start} to {end} in steps of {step}.")
    count = -((start - end) // step) if whole else math.ceil((end - start) / step)
    positions = trace.iota(count)
    if (start, step) != (0, 1):  # in the type that torch's kernels use
        wide = dtypes.INT64 if result.kind != "f" else dtypes.FLOAT32 if result.bits < 32 else dtypes.FLOAT64
        trace.constants_vary = True  # they are often sizes
        positions = trace.compute(term(positions) * step + start, positions._spec._replace(dtype=wide))
    return trace.compute(Expr("full", positions), positions._spec._replace(dtype=result))


def _cat(trace: Tracer, parts: Sequence[Traced], axis: int = 0) -> Traced:
    like = asked(trace, aten.cat, parts, axis)
    parts = [x for x in parts if x._spec.shape != (0,)] or parts  # torch passes over those, whatever the rank
    return trace.concatenate(parts, axis_of(parts[0], axis), like)


def _stack(trace: Tracer, parts: Sequence[Traced], axis: int = 0) -> Traced:
    like = asked(trace, aten.stack, parts, axis)
    axis = views.normalise_axis(axis, len(like.shape))
    index = (*[slice(None)] * axis, None)
    return trace.concatenate([trace.viewed(x, views.basic_index(x._spec.shape, index)) for x in parts], axis, like)


def _flip(trace: Tracer, x: Traced, axes: Sequence[int]) -> Traced:
    spec = trace.result_of(aten.flip, (x, axes), {})
    for axis in axes if x._spec.shape else ():
        x = narrowed(trace, x, axis, slice(None, None, -1))
    return trace.compute(Expr("full", x), spec)


def _roll(trace: Tracer, x: Traced, shifts: Sequence[int], axes: Sequence[int] = ()) -> Traced:
    spec = trace.result_of(aten.roll, (x, shifts, axes), {})
    if not axes:
        flat = laid_out_like(None, spec.dtype, (math.prod(spec.shape),))
        rolled = _roll(trace, trace.view(copied(trace, x, memory_format=torch.contiguous_format), flat, 0), shifts, [0])
        x = trace.view(rolled, laid_out_like(None, spec.dtype, spec.shape), 0)
    for shift, axis in zip(shifts, axes, strict=False) if math.prod(spec.shape) > 1 else ():
        seam = -shift % spec.shape[axis]
        parts = narrowed(trace, x, axis, slice(seam, None)), narrowed(trace, x, axis, slice(seam))
        x = trace.concatenate(parts, axis_of(x, axis), spec)
    return trace.compute(Expr("full", x), spec)


def _constant_pad(trace: Tracer, x: Traced, pads: Sequence[int], value: Any = 0) -> Traced:
    like = asked(trace, aten.constant_pad_nd, x, [min(max(n, 0), 1) for n in pads], value)
    ends = list(zip(range(len(x._spec.shape))[::-1], pads[::2], pads[1::2], strict=False))
    for axis, before, after in ends:
        start, end = max(-before, 0), x._spec.shape[axis] - max(-after, 0)
        if end < start:
            raise InputError(f"The pads {list(pads)} take more than the shape {x._spec.shape} has.")
        x = narrowed(trace, x, axis, slice(start, end))
    shape = list(x._spec.shape)
    for axis, before, after in ends:
        shape[axis] += max(before, 0) + max(after, 0)
    inside = whole = filled(trace, laid_out_like(like, like.dtype, tuple(shape)), value)
    for axis, before, _ in ends:
        inside = narrowed(trace, inside, axis, slice(max(before, 0), max(before, 0) + x._spec.shape[axis]))
    trace.write(inside, x)
    return whole


def _edge_pad(operator: Any, reflects: bool) -> Callable[..., Traced]:
    def pad(trace: Tracer, x: Traced, pads: Sequence[int]) -> Traced:
        like = asked(trace, operator, x, [0] * len(pads))
        for axis, before, after in zip(range(len(x._spec.shape))[::-1], pads[::2], pads[1::2], strict=False):
            n = x._spec.shape[axis]
            if (reflects and max(before, after) >= n) or n + before + after < 1:
                raise InputError(f"The pads {list(pads)} do not fit the shape {x._spec.shape}.")
            counts = max(before, 0), max(after, 0)
            if reflects:
                sides = [narrowed(trace, narrowed(trace, x, axis, outward), axis, part) for outward, part in (
                    (slice(1, 1 + counts[0]), slice(None, None, -1)), (slice(None, None, -1), slice(1, 1 + counts[1])),
                )]  # fmt: skip
            else:
                edges = (narrowed(trace, x, axis, part) for part in (slice(1), slice(n - 1, n)))
                sides = [_expanded(trace, edge, axis, count) for edge, count in zip(edges, counts, strict=True)]
            x = trace.concatenate([sides[0], x, sides[1]], axis, like)
            x = narrowed(trace, x, axis, slice(max(-before, 0), x._spec.shape[axis] - max(-after, 0)))
        return trace.compute(Expr("full", x), laid_out_like(like, like.dtype, x._spec.shape))

    return pad


def _expanded(trace: Tracer, x: Traced, axis: int, count: int) -> Traced:
    shape = x._spec.shape
    return trace.viewed(x, views.broadcast(shape, (*shape[:axis], count, *shape[axis + 1 :])))


def _repeat(trace: Tracer, x: Traced, counts: Sequence[int]) -> Traced:
    asked(trace, aten.repeat, x, [min(n, 1) for n in counts])
    added = len(counts) - len(x._spec.shape)
    dtype, shape, strides = x._spec.dtype, (1,) * added + x._spec.shape, (0,) * added + x._spec.strides
    pairs = tuple(n for pair in zip(counts, shape, strict=True) for n in pair)
    tiles = trace.view(x, Spec(dtype, pairs, tuple(step for stride in strides for step in (0, stride))), x._offset)
    copy = trace.compute(Expr("full", tiles), laid_out_like(None, dtype, pairs))
    return trace.view(copy, laid_out_like(None, dtype, tuple(a * b for a, b in zip(counts, shape, strict=True))), 0)


def _triangle(operator: Any, test: str) -> Callable[..., Traced]:
    def keep(trace: Tracer, x: Traced, diagonal: int = 0) -> Traced:
        spec, (rows, columns) = trace.result_of(operator, [x], {}), x._spec.shape[-2:]
        plane = Spec(dtypes.INT32, (rows, columns), (columns, 1))
        row = trace.viewed(trace.iota(rows), views.basic_index((rows,), (slice(None), None)))
        trace.constants_vary = True
        kept = Expr(test, term(trace.iota(columns)) - row, min(max(diagonal, -rows), columns))
        mask = trace.compute(Expr("where", kept, 1, 0), plane)
        return trace.compute(Expr("where", mask, x, Fixed(0)), spec)

    return keep


def _scattered(trace: Tracer, whole: Traced, axis: int, part: slice | int, values: Traced) -> Traced:
    trace.write(narrowed(trace, whole, axis, part), values)
    return whole


def _zeros_for(trace: Tracer, g: Traced, shape: Sequence[int]) -> Traced:
    return filled(trace, new_spec(trace, shape, g), Fixed(0))


def _constant(value: int, make_spec: Callable[..., Spec]) -> Callable[..., Traced]:
    return lambda trace, *args, **options: filled(trace, make_spec(trace, *args, **options), Fixed(value))


def _new_spec_like(trace: Tracer, x: Traced, shape: Sequence[int], **options: Any) -> Spec:
    return new_spec(trace, shape, x, **options)


_SPECS: dict[str, Callable[..., Spec]] = {"{}": new_spec, "{}_like": spec_like, "new_{}": _new_spec_like}

STRUCTURAL: dict[str, Callable[..., Any]] = {
    # An empty tensor may hold anything.
    **{
        form.format(name): _constant(value, make)
        for form, make in _SPECS.items()
        for name, value in (("empty", 0), ("zeros", 0), ("ones", 1))
    },
    "_efficientzerotensor": _constant(0, new_spec),
    "zero": _constant(0, spec_like),
    "full": _full,
    "full_like": lambda trace, x, value, **options: filled(trace, spec_like(trace, x, **options), value),
    "new_full": lambda trace, x, shape, value, **options: filled(trace, new_spec(trace, shape, x, **options), value),
    "scalar_tensor": lambda trace, value, **options: filled(trace, new_spec(trace, [], **options), value),
    "fill": lambda trace, x, value: filled(trace, trace.result_of(aten.fill, (x, value), {}), value),
    "empty_strided": _empty_strided,
    "new_empty_strided": lambda trace, x, shape, strides, **options: _empty_strided(
        trace, shape, strides, x, **options
    ),
    "arange": _arange,
    "clone": copied,
    "_to_copy": copied,
    "lift_fresh_copy": copied,
    "copy": lambda trace, x, source, non_blocking=False: trace.compute(
        Expr("full", _fitting(source, x)), spec_like(trace, x)
    ),
    "cat": _cat,
    "stack": _stack,
    "flip": _flip,
    "roll": _roll,
    "repeat": _repeat,
    "constant_pad_nd": _constant_pad,
    **{
        (name := f"{kind}_pad{rank}d"): _edge_pad(getattr(aten, name), kind == "reflection")
        for kind in ("reflection", "replication")
        for rank in (1, 2, 3)
    },
    "tril": _triangle(aten.tril, "less_equal"),
    "triu": _triangle(aten.triu, "greater_equal"),
    "slice_scatter": lambda trace, x, values, axis=0, start=None, end=None, step=1: _scattered(
        trace, copied(trace, x), axis, slice(start, end, step), values
    ),
    "select_scatter": lambda trace, x, values, axis, index: _scattered(trace, copied(trace, x), axis, index, values),
    "slice_backward": lambda trace, g, shape, axis, *bounds: _scattered(
        trace, _zeros_for(trace, g, shape), axis, slice(*bounds), g
    ),
    "select_backward": lambda trace, g, shape, axis, index: _scattered(
        trace, _zeros_for(trace, g, shape), axis, index, g
    ),
}


def _fitting(source: Any, x: Traced) -> Any:
    if isinstance(source, Traced):
        views.broadcast(source._spec.shape, x._spec.shape)
    return source
