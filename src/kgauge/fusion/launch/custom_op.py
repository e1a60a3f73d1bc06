"""Fused functions inside `torch.compile`, as the custom operators kgauge::fused and kgauge::fused_backward."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from kgauge.errors import FuseError
from kgauge.fusion.frontends.recording import split_structure
from kgauge.fusion.launch.autograd import Differentiable, refuse_second_derivative
from kgauge.fusion.launch.calls import Form, by_handle, call_with
from kgauge.fusion.launch.torch import FRONTEND
from kgauge.runtime.bounded import BoundedDict

_TENSOR, _NUMBER = object(), object()
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


@dataclasses.dataclass
class _Site:
    """All of a call that an operator's arguments cannot carry."""

    fused: "weakref.ref[Any]"  # the Fused
    template: tuple[Any, ...]
    form: Form | None
    autocast: tuple[Any, ...]  # a compiled graph runs with autocast off, so the state it was traced in is kept
    rebuild: Callable[[list[Any]], Any] = list
    differentiables: BoundedDict[Any, Differentiable] = dataclasses.field(default_factory=lambda: BoundedDict(256))

    @contextlib.contextmanager
    def entered(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Iterator[tuple[Any, list[Any]]]:
        fused, sources = self.fused(), {id(_TENSOR): iter(tensors), id(_NUMBER): iter(numbers)}
        assert fused is not None
        with contextlib.ExitStack() as stack:
            for kind, dtype, now in zip(("cpu", "cuda"), self.autocast, FRONTEND.autocast(), strict=True):
                if dtype != now:
                    stack.enter_context(torch.autocast(kind, dtype or None, enabled=bool(dtype)))
            yield fused, [next(sources[id(x)]) if id(x) in sources else x for x in self.template]


_sites: dict[str, _Site] = {}


def _site(name: str) -> _Site:
    if name not in _sites:
        raise FuseError("This graph calls a fused function that no longer exists in this process. Compile it again.")
    return _sites[name]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_in_graph(handle: str, names: Sequence[str], out_count: int, *args: Any) -> Any:
    """Dynamo records this call as it is, and AOTAutograd then traces through it."""
    fused, count = by_handle[handle], len(args) - out_count
    args, outs = args[:count], args[count:]
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    numbers = [x for x in args if type(x) in _NUMBERS]
    template = tuple(_TENSOR if isinstance(x, torch.Tensor) else _NUMBER if type(x) in _NUMBERS else x for x in args)
    autocast = FRONTEND.autocast()
    slots = ["tensor" if x is _TENSOR else "number" if x is _NUMBER else repr(x) for x in template]
    name = f"{handle}{slots}{list(names)}{autocast}"
    if name not in _sites:
        _sites[name] = _Site(weakref.ref(fused), template, (tuple(names), 0) if names else None, autocast)
        weakref.finalize(fused, _sites.pop, name, None)
    results = torch.ops.kgauge.fused(name, tensors, numbers)
    if outs:
        results = [out.copy_(result) for out, result in zip(outs, results, strict=True)]
    return _sites[name].rebuild(results)


def _forward(name: str, tensors: list[Any], numbers: list[Any]) -> list[Any]:
    site = _site(name)
    with site.entered(tensors, numbers) as (fused, args), torch.no_grad():
        results, site.rebuild = split_structure(call_with(fused, args, site.form))
    return results


def _forward_shapes(name: str, tensors: list[Any], numbers: list[Any]) -> list[Any]:
    site = _site(name)
    with site.entered(tensors, numbers) as (fused, args):
        results, site.rebuild = split_structure(call_with(fused._function, args, site.form))
    return [_dense_like(x) for x in results]


def _dense_like(x: Any) -> Any:
    broadcast = any(isinstance(stride, int) and stride == 0 for stride in x.stride())
    return torch.empty_like(x, memory_format=torch.contiguous_format if broadcast else torch.preserve_format)


def _backward(name: str, tensors: list[Any], numbers: list[Any], wanted: list[int], gradients: list[Any]) -> list[Any]:
    site = _site(name)
    positions = [k for k, x in enumerate(site.template) if x is _TENSOR]
    with site.entered(tensors, numbers) as (fused, args), torch.no_grad():
        fused._check_guards()
        key = FRONTEND.signature(args)[0], tuple(wanted), repr(numbers), fused._generation
        if (call := site.differentiables.get(key)) is None:
            binding = fused._bind(args, site.form, symbolic=not numbers)
            call = site.differentiables.put(key, Differentiable(binding, frozenset(positions[k] for k in wanted)))
        found = call.gradients(args, gradients)
    return [_dense_like(tensors[k]).zero_() if found[positions[k]] is None else found[positions[k]] for k in wanted]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.name, tensors, ctx.numbers = inputs
    ctx.wanted = [k for k, x in enumerate(tensors) if x.requires_grad]
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradients: list[Any]) -> tuple[Any, ...]:
    refuse_second_derivative()
    tensors = list(ctx.saved_tensors)
    found = dict(zip(ctx.wanted, _BACKWARD(ctx.name, tensors, ctx.numbers, ctx.wanted, gradients), strict=True))
    return None, [found.get(k) for k in range(len(tensors))], None if ctx.numbers else []


_OPTIONS = {"mutates_args": (), "tags": (torch.Tag.needs_exact_strides,)}
_FORWARD = torch.library.custom_op(
    "kgauge::fused", _forward, schema="(str name, Tensor[] tensors, Scalar[] numbers) -> Tensor[]", **_OPTIONS
)
_BACKWARD = torch.library.custom_op(
    "kgauge::fused_backward",
    _backward,
    schema="(str name, Tensor[] tensors, Scalar[] numbers, int[] wanted, Tensor?[] gradients) -> Tensor[]",
    **_OPTIONS,
)
_FORWARD.register_fake(_forward_shapes)
_BACKWARD.register_fake(lambda name, tensors, numbers, wanted, gradients: [_dense_like(tensors[k]) for k in wanted])
_FORWARD.register_autograd(_differentiate, setup_context=_keep)
