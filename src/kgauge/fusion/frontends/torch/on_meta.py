"""Operators that run on torch's meta tensors, which have shapes and no data."""

from collections.abc import Sequence
from typing import Any

import torch

from kgauge.fusion.frontends.expressions import checked_dtype
from kgauge.fusion.frontends.frontend import Refusal, Spec
from kgauge.fusion.frontends.symbols import Symbol, value_of
from kgauge.fusion.frontends.traced import Traced
from kgauge.fusion.frontends.tracing import Tracer
from kgauge.fusion.ir.tensors import LibraryCall, TensorNode, span
from kgauge.runtime.arrays.nested import leaves, mapped
from kgauge.runtime.arrays.torch import from_torch_dtype, to_torch_dtype


def _meta(x: Any) -> Any:
    if not isinstance(x, Traced):
        return torch.device("meta") if isinstance(x, torch.device) else value_of(x)
    size = max(span(*x._storage.spec[1:]).stop, x._offset)
    return torch.empty(size, dtype=to_torch_dtype(x._spec.dtype), device="meta").as_strided(*x._spec[1:], x._offset)


def _spec_of(meta: Any) -> Spec:
    return Spec(checked_dtype(from_torch_dtype(meta.dtype)), tuple(meta.shape), meta.stride())


def take_view(trace: Tracer, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Any view is its strides and its offset, so one rule serves them all."""
    x, name = args[0], op.overloadpacket.__name__
    if any(isinstance(other, Traced) for other in args[1:]) or name.startswith("resize"):
        return NotImplemented
    if name.startswith("as_strided") and x._storage.argument is not None:
        whole = x._storage.spec
        if (
            args[3:] or kwargs or len(span(*whole[1:])) != torch.Size(whole.shape).numel()
        ) and x._storage.argument < trace.arguments:
            raise Refusal("as_strided with an offset into an argument, or on one with gaps", "Take the view outside.")
    trace.uses_shapes |= name not in ("detach", "alias")

    def view(meta: Any) -> Traced:
        if meta.element_size() != x._spec.dtype.itemsize:
            raise Refusal("a view as a dtype of another size")
        return trace.view(x, _spec_of(meta), meta.storage_offset())

    return mapped(op(_meta(x), *args[1:], **kwargs), view)


def call_torch(trace: Tracer, op: Any, in_place: bool, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Leave an operator to torch, which then runs it between kernels. One that is in place works on a copy."""
    operands = tuple(trace.read(x) for _, x in leaves((args, kwargs)) if isinstance(x, Traced))
    template = mapped((args, kwargs), lambda x: Traced if isinstance(x, Traced) else x)

    def run(tensors: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        rest = iter(tensors)
        args, kwargs = mapped(
            template, lambda x: next(rest) if x is Traced else x.evaluate(arguments) if type(x) is Symbol else x
        )
        found = op(args[0].clone(), *args[1:], **kwargs) if in_place else op(*args, **kwargs)
        return [x for _, x in leaves(found) if x is not None]

    call, made = LibraryCall(op.overloadpacket.__name__, run), list[Traced]()

    def result(meta: Any) -> Traced | None:
        if meta is None:
            return None
        spec = _spec_of(meta).dense()
        made.append(
            trace.holding(trace.graph.add(TensorNode("call", *spec, operands, (call, len(made))), trace.line), spec)
        )
        return made[-1]

    trace.uses_shapes = True
    on_meta = mapped((args, kwargs), _meta)
    return mapped(op(*on_meta[0], **on_meta[1]), result)
