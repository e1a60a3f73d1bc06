"""Fused functions inside `torch.compile`, as the custom operators kgauge::fused and kgauge::fused_backward.

The operators change nothing and draw nothing: the graph draws the seed, and copies new values into their arguments.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kgauge.compat import torch as compat
from kgauge.errors import FuseError
from kgauge.fusion.frontends.recording import Rebuild, rebuilder
from kgauge.fusion.frontends.torch.tracer import describe
from kgauge.fusion.launch.autograd import Differentiable, refuse_second_derivative, write_back
from kgauge.fusion.launch.binding import Binding, Runner
from kgauge.fusion.launch.calls import Form, by_handle
from kgauge.fusion.launch.specializer import Specializer, tracing
from kgauge.fusion.launch.torch import FRONTEND
from kgauge.runtime.arrays.nested import leaves

_TENSOR, _NUMBER = object(), object()
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


def _needing_gradient() -> Any:
    """A tensor that is no leaf, as a graph's values are not."""
    return torch.empty(0, device="cpu", requires_grad=True).clone()


class _Watcher(compat.dispatch_mode()):  # type: ignore[misc]
    """Inside a custom operator torch counts no versions, so a write shows only here."""

    def __init__(self) -> None:
        super().__init__()
        self.draws, self.targets = False, list[Any]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "prim":  # those only read a fake tensor's attributes
            about = describe(op)
            self.draws |= torch.Tag.nondeterministic_seeded in op.tags
            self.targets += (x for _, x in leaves([args[: about.in_place], [kwargs[name] for name in about.outs]]))
        return op(*args, **kwargs or {})


class _Site(Specializer):
    """One call in a graph, with all that an operator's arguments cannot carry."""

    def __init__(self, fused: Specializer, template: Sequence[Any], form: Form | None, wanted: Sequence[bool]) -> None:
        super().__init__(fused._function, fused._options)
        self._template, self._form, self._wanted = template, form, wanted
        # A compiled graph runs with autocast and autograd off, so the state that it was traced in is kept.
        self._autocast, self._grad = FRONTEND.autocast(), torch.is_grad_enabled()
        self.rebuild: Rebuild | None = None
        self.written: list[int] = []
        self.draws = False

    @contextlib.contextmanager
    def _as_traced(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for kind, dtype, now in zip(("cpu", "cuda"), self._autocast, FRONTEND.autocast(), strict=True):
                if dtype != now:
                    stack.enter_context(torch.autocast(kind, dtype or None, enabled=bool(dtype)))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            yield

    def arguments(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        sources = {id(_TENSOR): iter(tensors), id(_NUMBER): iter(numbers)}
        return [next(sources[id(x)]) if id(x) in sources else x for x in self._template]

    def rehearse(self, args: Sequence[Any]) -> list[Any]:
        """Run the plain function on copies of fake tensors. It gives the results, then the changed arguments."""
        with tracing, self._as_traced(), torch.inference_mode(False), torch.set_grad_enabled(self._grad):
            copies = [
                x.detach().new_empty_strided(x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in args
            ]
            self._captured()
            with _Watcher() as watcher:
                returned = self._call_flat(self._form, *copies)
        self.written = [
            k
            for k, x in enumerate(copies)
            if isinstance(x, torch.Tensor) and any(compat.is_alias(x, y) for y in watcher.targets)
        ]
        places = {id(copies[k]): ~k for k in self.written}
        results = list({id(x): x for _, x in leaves(returned) if x is not None and id(x) not in places}.values())
        places |= {id(x): k for k, x in enumerate(results)}
        self.rebuild = rebuilder(returned, [None if x is None else places[id(x)] for _, x in leaves(returned)])
        self.draws = watcher.draws
        return [*results, *(copies[k] for k in self.written)]

    def prepared(self, tensors: Sequence[Any], numbers: Sequence[Any], seed: Any) -> tuple[Any, list[int], list[Any]]:
        """The binding or, with gradients, its `Differentiable`; and what either is called with."""
        # Each is an object of its own, as in the rehearsal, and has no flag that could change between the passes.
        args = self.arguments([x.detach() for x in tensors], numbers)
        self._check_guards()
        self._captured()
        with self._as_traced():
            found = self._run(args, self._form)
            call, pointers, draws = self._first_run(args, self._form) if found is NotImplemented else found
        return (call, [*pointers, seed.data_ptr()], [*args, seed]) if draws else (call, pointers, args)

    def _traced_as(self, args: Sequence[Any]) -> Sequence[Any]:
        with compat.undisturbed():
            return [_needing_gradient() if wanted else x for x, wanted in zip(args, self._wanted, strict=True)]

    def _make_runner(self, binding: Binding, args: Sequence[Any]) -> Runner:
        recording = binding.recording
        call = (
            Differentiable(binding, keeps_totals=False)
            if recording.gradients
            else binding.varied(recording.without_writes())
        )

        def run(pointers: list[int], args: Sequence[Any]) -> Any:
            binding.check_scalars(args)
            return call, pointers, recording.draws

        return run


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
    template = [_TENSOR if isinstance(x, torch.Tensor) else _NUMBER if type(x) in _NUMBERS else x for x in args]
    wanted = [isinstance(x, torch.Tensor) and x.requires_grad and torch.is_grad_enabled() for x in args]
    slots = ["tensor" if x is _TENSOR else "number" if x is _NUMBER else repr(x) for x in template]
    name = f"{handle}{slots}{list(names)}{FRONTEND.autocast()}{wanted}{torch.is_grad_enabled()}"
    if name not in _sites:
        site = _Site(fused, template, (tuple(names), 0) if names else None, wanted)
        site.rehearse(args)
        _sites[name] = site
        weakref.finalize(fused, _sites.pop, name, None)
    site = _sites[name]
    if site.written and len(set(map(id, tensors))) < len(tensors):
        raise FuseError("Inside torch.compile, a fused function that writes cannot take one tensor twice.")
    device = next((x.device for x in tensors if not x.is_cpu), "cpu")
    seed = torch.randint(-(2**63), 2**63 - 1, (1,), device=device) if site.draws else None
    results = torch.ops.kgauge.fused(name, tensors, numbers, seed)
    end = len(results) - len(site.written)
    write_back([args[k] for k in site.written], results[end:])
    if outs:
        results = [out.copy_(result) for out, result in zip(outs, results[:end], strict=True)]
    assert site.rebuild is not None
    return site.rebuild(results[:end], args)


def _forward(name: str, tensors: list[Any], numbers: list[Any], seed: Any) -> list[Any]:
    call, pointers, args = _site(name).prepared(tensors, numbers, seed)
    results: list[Any] = (call.binding if isinstance(call, Differentiable) else call).compute(pointers, args)
    return results


def _forward_shapes(name: str, tensors: list[Any], numbers: list[Any], seed: Any) -> list[Any]:
    site = _site(name)
    return [_dense_like(x) for x in site.rehearse(site.arguments(tensors, numbers))]


def _dense_like(x: Any) -> Any:
    broadcast = any(isinstance(stride, int) and stride == 0 for stride in x.stride())
    return torch.empty_like(x, memory_format=torch.contiguous_format if broadcast else torch.preserve_format)


def _backward(
    name: str, tensors: list[Any], numbers: list[Any], seed: Any, wanted: list[int], gradients: list[Any]
) -> list[Any]:
    call, _, args = _site(name).prepared(tensors, numbers, seed)
    found = call.gradients(args, gradients) if isinstance(call, Differentiable) else [None] * len(args)
    found = [gradient for gradient, x in zip(found, args, strict=True) if isinstance(x, torch.Tensor)]
    results = []
    for k in wanted:  # an operator's result may not be one of its arguments
        if found[k] is None or any(found[k] is given for given in gradients):
            own = _dense_like(tensors[k])
            found[k] = own.zero_() if found[k] is None else own.copy_(found[k])
        results.append(found[k])
    return results


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.name, tensors, ctx.numbers, seed = inputs
    site = _site(ctx.name)
    ctx.wanted = [k for k, x in enumerate(tensors) if x.requires_grad]
    changed = [site.arguments(tensors, ctx.numbers)[k] for k in site.written]
    ctx.save_for_backward(seed, *(x.clone() if any(x is y for y in changed) else x for x in tensors))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradients: list[Any]) -> tuple[Any, ...]:
    refuse_second_derivative()
    seed, *tensors = ctx.saved_tensors
    found = dict(zip(ctx.wanted, _BACKWARD(ctx.name, tensors, ctx.numbers, seed, ctx.wanted, gradients), strict=True))
    return None, [found.get(k) for k in range(len(tensors))], None if ctx.numbers else [], None


_OPTIONS = {"mutates_args": (), "tags": (torch.Tag.needs_exact_strides,)}
_CALL = "str name, Tensor[] tensors, Scalar[] numbers, Tensor? seed"
_FORWARD = torch.library.custom_op("kgauge::fused", _forward, schema=f"({_CALL}) -> Tensor[]", **_OPTIONS)
_BACKWARD = torch.library.custom_op(
    "kgauge::fused_backward", _backward, schema=f"({_CALL}, int[] wanted, Tensor?[] gradients) -> Tensor[]", **_OPTIONS
)
_FORWARD.register_fake(_forward_shapes)
_BACKWARD.register_fake(
    lambda name, tensors, numbers, seed, wanted, gradients: [_dense_like(tensors[k]) for k in wanted]
)
_FORWARD.register_autograd(_differentiate, setup_context=_keep)
