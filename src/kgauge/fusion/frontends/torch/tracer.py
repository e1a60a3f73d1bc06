"""Traces a torch function below autograd, where it is a sequence of ATen operators.

torch decides what the function means: aliases, modes, autocast and gradients are settled before an operator arrives.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from kgauge.compat import torch as compat
from kgauge.fusion.frontends.expressions import Elements, Expr, checked_dtype
from kgauge.fusion.frontends.frontend import Refusal, Spec
from kgauge.fusion.frontends.symbols import NeedsValue
from kgauge.fusion.frontends.torch.compound import COMPOUND
from kgauge.fusion.frontends.torch.elementwise import ELEMENTWISE
from kgauge.fusion.frontends.torch.gradients import TracedGradients
from kgauge.fusion.frontends.torch.indexing import INDEXING
from kgauge.fusion.frontends.torch.losses import LOSSES
from kgauge.fusion.frontends.torch.norms import NORMS
from kgauge.fusion.frontends.torch.on_meta import call_torch, take_view
from kgauge.fusion.frontends.torch.random import RANDOM
from kgauge.fusion.frontends.torch.reductions import REDUCTIONS
from kgauge.fusion.frontends.torch.stand_in import TracedTensor
from kgauge.fusion.frontends.torch.structural import STRUCTURAL, asked, aten
from kgauge.fusion.frontends.traced import UNKNOWN_OPERATION, Traced
from kgauge.fusion.frontends.tracing import CLOSED_OVER, Tracer, laid_out_like
from kgauge.fusion.ir.graph import Line, compute_dtype
from kgauge.runtime.arrays.nested import leaves, mapped
from kgauge.runtime.arrays.torch import from_torch_dtype, torch_device
from kgauge.runtime.arrays.view import ArrayView

_SHAPED = STRUCTURAL | INDEXING | COMPOUND | REDUCTIONS | NORMS | LOSSES
REDUCING = frozenset((*REDUCTIONS, *NORMS, *LOSSES, "_fused_rms_norm"))  # torch takes the last apart
KNOWN = frozenset((*_SHAPED, *REDUCING, *ELEMENTWISE, *RANDOM))
_MAX_LITERAL = 64  # elements of a tensor that the function makes from a list
_DECOMPOSED = {"rot90", "diagonal_backward", "diag_embed", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"}
_LAZY_VIEWS = {"_neg_view", "_conj", "view_as_real", "view_as_complex"}  # they change values, which strides cannot say
_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}  # beside those that say so themselves
_REDUCED_IN_OUT = {"sum", "nansum", "prod", "mean"}  # they work in the dtype of their out=
_PLACEMENT = ("device", "layout", "pin_memory", "generator")


class Operator(NamedTuple):
    name: str  # of its form that is not in place
    in_place: bool
    outs: tuple[str, ...]
    is_view: bool
    composite: bool  # autograd has usually taken it apart already, but not in inference mode
    numbers: frozenset[int | str]  # the parameters that take a number as data


@functools.cache
def describe(op: Any) -> Operator:
    schema, name = compat.schema_of(op), op.overloadpacket.__name__ if op.namespace == "aten" else op.name()
    written = [x for x in schema.arguments if x.alias_info and x.alias_info.is_write]
    in_place = bool(written) and written[0].name == schema.arguments[0].name
    if in_place:
        name = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
    data = [
        (k, x.name)
        for k, x in enumerate(schema.arguments)
        if any(t in str(x.type) for t in ("number", "float", "Tensor"))
    ]
    return Operator(
        name,
        in_place,
        tuple(x.name for x in written if x.kwarg_only),
        op.is_view or name in _VIEWS or torch.Tag.inplace_view in op.tags,
        op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd),
        frozenset(key for pair in data for key in pair),
    )


class _Mode(compat.dispatch_mode()):  # type: ignore[misc]
    def __init__(self, trace: "TensorTracer") -> None:
        super().__init__()
        self._trace = trace

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._trace.dispatch(op, args, kwargs or {})


class _NotALeaf(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: TracedTensor) -> TracedTensor:
        return TracedTensor(x._traced, x.device)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient


class TensorTracer(Tracer):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.in_backward = False
        self.leaves: dict[int, TracedTensor] = {}  # the arguments that need a gradient
        self._histories: dict[int, Any] = {}  # each argument's grad_fn, by the serial of its storage
        self._forward_lines: dict[int | None, Line | None] = {}
        self._strays: list[weakref.ref[Any]] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with compat.undisturbed(), _Mode(self):
            yield

    def stand_in(self, position: int, argument: Any, view: ArrayView | None) -> Any:
        if view is not None:
            x = TracedTensor(self.input(position, view), torch_device(self.device))
        elif argument.requires_grad and torch.is_grad_enabled():
            raise Refusal("a gradient for a CPU tensor beside GPU tensors", "Move it to the GPU.")
        else:
            spec = Spec(checked_dtype(from_torch_dtype(argument.dtype)), (), ())
            value = self.scalar(position, lambda args: args[position].item(), compute_dtype(spec.dtype))
            elements = Elements(self, spec)
            return TracedTensor(self.holding(elements.cast(value, spec.dtype), spec), argument.device)
        if isinstance(argument, torch.nn.Parameter):
            compat.pass_for_parameter(x)
        if argument.requires_grad:
            self.leaves[position] = x.requires_grad_()
            if not argument.is_leaf and not torch.is_inference_mode_enabled():  # so that it may be changed in place
                with torch.enable_grad():
                    x = _NotALeaf.apply(x)
        self._histories[x._traced._storage.serial] = x, x.grad_fn
        return x

    def unwrap(self, value: Any) -> Traced | None:
        if not isinstance(value, TracedTensor):
            return None
        if any(reference() is not None for reference in self._strays):  # it outlived the run, so it came from outside
            raise Refusal(*CLOSED_OVER)
        return value._traced

    def gradients(self, outputs: Sequence[Any]) -> Any:
        if stray := next((x.device for x in outputs if x.device != torch_device(self.device)), None):
            raise Refusal(f"a result on {stray}", "All results must be on the arguments' device.")
        varying = [x.requires_grad and not self._changed_behind_autograd(x) for x in outputs]
        return TracedGradients(self, outputs, varying) if self.leaves and any(varying) else None

    def _changed_behind_autograd(self, x: TracedTensor) -> bool:
        argument, history = self._histories.get(x._traced._storage.serial, (None, None))
        return x is argument and x.grad_fn is history and x._traced._storage.writes > 0

    def dispatch(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, in_place, outs, is_view, composite, numbers = about = describe(op)
        if name == "lift_fresh":
            return self._literal(args[0])
        if composite and (name not in ELEMENTWISE or is_view):
            with _Mode(self):
                return op.decompose(*args, **kwargs)
        given = mapped((args, kwargs), self._adopted)
        if outs:
            return self._into_outs(op, outs, *given)
        tensors = [x for _, x in leaves(given) if isinstance(x, TracedTensor)]
        args, kwargs = self._operands(numbers, *given)
        self._note(op, (args, kwargs))
        if name == "_local_scalar_dense":
            return self._value_of(tensors[0]).item()
        device = self._device_of(name, tensors, kwargs, in_place)
        if is_view and name not in _LAZY_VIEWS:
            found = take_view(self, op, args, kwargs)
        else:
            found = self._computed(op, about, args, {k: v for k, v in kwargs.items() if k not in _PLACEMENT})
        if found is NotImplemented:
            return self._otherwise(op, about, given, (args, kwargs), device)
        if in_place:
            return self._store(tensors[0], found, is_view)
        results = mapped(found, lambda x: x and TracedTensor(x, device))
        makers = [x._maker() for x in tensors]
        if isinstance(results, TracedTensor) and all(makers) and name not in RANDOM:
            frozen = mapped(given, lambda x: x._maker() if isinstance(x, TracedTensor) else x)
            results._literal = functools.partial(self._replay, op, frozen), found._storage.writes
        return results

    def _note(self, op: Any, operands: Any) -> None:
        self.note(op, operands)
        if self.in_backward:  # a gradient's line is that of its forward operator
            self.line = self.line or self._forward_lines.get(compat.autograd_node_number(backward=True))
        elif self.leaves:
            self._forward_lines.setdefault(compat.autograd_node_number(backward=False), self.line)

    def _operands(self, numbers: frozenset[int | str], args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """With traced arrays for stand-ins, and symbols for their tags."""

        def convert(key: int | str, value: Any) -> Any:
            if isinstance(value, TracedTensor):
                return value._traced
            if isinstance(value, tuple | list):
                return [convert(key, item) for item in value]
            if type(value) in (int, float) and value in self.tags:
                if key not in numbers:  # a size or an axis
                    raise NeedsValue
                return self.tags[value]
            return value

        return [convert(*pair) for pair in enumerate(args)], {key: convert(key, x) for key, x in kwargs.items()}

    def _device_of(self, name: str, tensors: Sequence[Any], kwargs: dict[str, Any], in_place: bool) -> Any:
        if kwargs.get("generator") is not None or kwargs.get("layout") not in (None, torch.strided):
            raise Refusal(f"{name} with a generator or a layout of its own", "Leave that argument out.")
        own, sources = torch_device(self.device), {x.device for x in tensors}
        device = (
            tensors[0].device if in_place else kwargs.get("device") or (own if own in sources else torch.device("cpu"))
        )
        device = own if device.type == own.type and device.index in (None, own.index) else device
        if (device.type != "cpu" and device != own) or (
            own in sources and device != own and name in ("_to_copy", "copy")
        ):
            raise Refusal(f"a copy to {device}")
        if (
            len(sources) > 1
            and name not in ("copy", "index")
            and any(x.device != own and x._traced._spec.shape for x in tensors)
        ):
            raise Refusal(f"{name} of tensors on {own} and on the CPU", "Make them with device=.")
        return device

    def _computed(self, op: Any, about: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, in_place = about.name, about.in_place
        if draw := RANDOM.get(name + "_" * in_place):
            if self.in_backward:
                raise Refusal("random numbers in a backward pass", "Put checkpointing around the fused function.")
            return draw(self, *args, **kwargs)
        if in_place and name in ELEMENTWISE:
            asked(self, op, *args, **kwargs)  # torch's own rules for the target's dtype
        found = _SHAPED[name](self, *args, **kwargs) if name in _SHAPED else NotImplemented
        if found is NotImplemented and name in ELEMENTWISE:
            spec = self.result_of(getattr(aten, name) if in_place else op, args, kwargs)
            return self.compute(ELEMENTWISE[name](*args, **kwargs), spec)
        return found

    def _otherwise(self, op: Any, about: Operator, given: Any, operands: Any, device: Any) -> Any:
        """An operator that is in no table."""
        name, tensors = about.name, [x for _, x in leaves(given) if isinstance(x, TracedTensor)]
        if name in _DECOMPOSED and (decomposition := compat.decomposition_of(op)):
            with _Mode(self):
                return decomposition(*given[0], **given[1])
        if self.in_backward and not about.is_view and torch.Tag.nondeterministic_seeded not in op.tags:
            found = call_torch(self, op, about.in_place, *operands)
            return (
                self._store(tensors[0], found, False)
                if about.in_place
                else mapped(found, lambda x: x and TracedTensor(x, device))
            )
        if all(x._maker() for x in tensors) and not about.in_place and torch.Tag.nondeterministic_seeded not in op.tags:
            real = self._replay(op, mapped(given, lambda x: x._maker() if isinstance(x, TracedTensor) else x))
            return mapped(real, lambda x: self._literal(x, device) if isinstance(x, torch.Tensor) else x)
        if name in ("index_put", "_index_put_impl", "nonzero"):
            raise Refusal("a write or a search by an index array", "Use where, or do it outside the fused function.")
        raise Refusal(
            {"mm": "matmul", "bmm": "matmul", "dot": "matmul", "mv": "matmul"}.get(name, name.lstrip("_")),
            UNKNOWN_OPERATION,
        )

    def _store(self, target: TracedTensor, value: Traced, is_view: bool) -> TracedTensor:
        if not is_view:
            self.write(target._traced, value)
        elif target._traced._storage.argument is None:
            target._traced = value
            compat.restride(target, *value._spec[1:], value._offset)
        else:
            raise Refusal("an in-place change of an argument's shape", "Take a view instead.")
        return target

    def _into_outs(self, op: Any, outs: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        targets = [kwargs.pop(name) for name in outs]
        if describe(op).name in _REDUCED_IN_OUT and kwargs.get("dtype") is None:
            kwargs["dtype"] = targets[0].dtype
        with _Mode(self):
            found = op.overloadpacket(*args, **kwargs)
        for target, value in zip(targets, found if outs[1:] else [found], strict=True):
            if target._traced._spec.shape != value._traced._spec.shape or not torch.can_cast(value.dtype, target.dtype):
                raise Refusal("an out= that does not fit its result", "Give it the result's shape and kind of dtype.")
            self.write(target._traced, value._traced)
        return tuple(targets) if outs[1:] else targets[0]

    def _adopted(self, value: Any) -> Any:
        """torch's own code makes a few 0-d tensors without the dispatcher. Any other real tensor came from outside."""
        if not isinstance(value, torch.Tensor) or isinstance(value, TracedTensor):
            return value
        if value.ndim or value.requires_grad:
            raise Refusal(*CLOSED_OVER)
        self._strays.append(weakref.ref(value))
        return self._literal(value.clone())

    def _literal(self, real: Any, device: Any = None) -> TracedTensor:
        if real.numel() > _MAX_LITERAL:
            raise Refusal(f"a constant tensor of over {_MAX_LITERAL} elements", CLOSED_OVER[1])
        values, spec = real.reshape(-1).tolist(), laid_out_like(None, from_torch_dtype(real.dtype), tuple(real.shape))
        self.note("literal", (values, spec))
        meaning = Expr("full", values[0] if values else 0)
        if len(values) > 1:
            positions = self.view(iota := self.iota(len(values)), spec._replace(dtype=iota._spec.dtype), 0)
            for at, value in enumerate(values[1:], 1):
                meaning = Expr("where", Expr("equal", positions, at), value, meaning)
        x = TracedTensor(self.compute(meaning, spec), device or real.device)
        x._literal = real.clone, 0
        return x

    def _value_of(self, x: TracedTensor) -> Any:
        if (make := x._maker()) is None:
            raise Refusal("a use of an array's value in Python", "Use torch's functions on the tensor instead.")
        return make()

    def _replay(self, op: Callable[..., Any], frozen: Any) -> Any:
        """Really run an operator, on tensors that come from numbers alone."""

        def real(value: Any) -> Any:
            if type(value) in (int, float) and value in self.tags:
                raise NeedsValue
            return value() if callable(value) else value

        args, kwargs = mapped(frozen, real)
        return op(*args, **kwargs)
