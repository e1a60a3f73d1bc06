"""Fused functions under torch's autograd."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from kgauge.errors import FuseError
from kgauge.fusion.frontends.frontend import Spec
from kgauge.fusion.ir.overlap import same_elements
from kgauge.fusion.launch.binding import Binding
from kgauge.fusion.launch.hazards import meetings_finder
from kgauge.fusion.schedule.base import Knobs
from kgauge.runtime.arrays.view import ArrayView
from kgauge.runtime.bounded import BoundedDict

_Backward = Callable[[list[int], Sequence[Any]], list[Any]]


class Differentiable:
    """A binding some of whose results need gradients. Its `args` end with the seed, if it draws."""

    def __init__(self, binding: Binding, *, keeps_totals: bool = True) -> None:
        """If it keeps totals, they follow the results of `self.binding`."""
        self._original, recording = binding, binding.recording
        self._traced = recording.gradients
        self._kept = self._traced.kept if keeps_totals else []
        forward = recording.without_writes()
        forward = dataclasses.replace(forward, results=[*forward.results, *self._kept])
        self.binding = binding.varied(forward) if recording.writes or self._kept else binding
        self.varying: Sequence[bool] = self._traced.varying
        # Only the arguments that the backward kernels read are kept alive: none, for a sum.
        self.saved = [k for k in self._traced.read if k < len(binding.arguments) and binding.arguments[k]]
        self._backwards: BoundedDict[Hashable, _Backward] = BoundedDict(8)
        self._find_meetings = meetings_finder(binding.distinct, binding.written)
        self._apply = _named(binding.options.code.name).apply

    def run(self, pointers: list[int], args: Sequence[Any]) -> Any:
        recording, written = self._original.recording, self._original.written
        if not written:
            with torch.enable_grad():  # the function may have turned it on itself
                return recording.rebuild(list(self._apply(self, pointers, *args)), args)
        self._original.check_apart(self._find_meetings(pointers))
        # As in torch.compile, new values are computed apart and then copied in, which autograd follows.
        with torch.enable_grad():
            kept = [x.clone() if k in written and k in self.saved else x for k, x in enumerate(args)]
            results = list(self._apply(self, pointers, *kept))
        write_back([args[k] for k in written], results[len(recording.results) :])
        return recording.rebuild(results[: len(recording.results)], args)

    def gradients(self, args: Sequence[Any], result_gradients: Sequence[Any], totals: Sequence[Any] = ()) -> list[Any]:
        """One for each argument, or None. In `args`, a tensor that was not saved may be None."""
        given = [
            x.resolve_neg() if x is not None and varies else None
            for x, varies in zip(result_gradients, self.varying, strict=True)
        ]
        values = [*args, *[None] * (not self.binding.recording.draws), *given, *totals]
        key, pointers = self.binding.frontend.signature(values)
        run = self._backwards.get(key) or self._backwards.put(
            key, self._plan_backward(values, len(values) - len(given) - len(totals))
        )
        return run(pointers, values)[: len(args)]

    def _plan_backward(self, values: Sequence[Any], first: int) -> _Backward:
        forward = self.binding
        views = [forward.frontend.library.view(x) if isinstance(x, torch.Tensor) else None for x in values]
        for k in self.saved:  # a hook or a copy may have given a saved tensor other strides than the trace knows
            if (
                (now := views[k])
                and (then := forward.arguments[k])
                and not same_elements(now._replace(pointer=0), then._replace(pointer=0))
            ):
                return functools.partial(self._run_restrided, k, then)
        recording, computed, passed = self._traced.backward(
            [view and Spec(view.dtype, *view[1:3]) for view in views[first : first + len(self.varying)]]
        )
        recording = self._traced.with_kept(recording) if self._kept else recording
        code = forward.options.code._replace(name=forward.options.code.name + "_backward")
        options = forward.options._replace(code=code, schedule="auto", knobs=Knobs())
        compute = (
            Binding(recording, forward.frontend, forward.device, forward.info, options, views).compute
            if computed
            else None
        )
        sources = [computed.index(k) + len(values) if k in computed else passed.get(k) for k in range(first)]

        def run(pointers: list[int], values: Sequence[Any]) -> list[Any]:
            found = [*values, *compute(pointers, values)] if compute else values
            return [None if at is None else found[at] for at in sources]

        return run

    def _run_restrided(self, k: int, view: ArrayView, pointers: list[int], values: Sequence[Any]) -> list[Any]:
        copy = restrided(values[k], view.strides)
        count = len(self.binding.arguments)
        end = len(values) - len(self._kept)
        return self.gradients(
            [*values[:k], copy, *values[k + 1 : count]], values[end - len(self.varying) : end], values[end:]
        )


def write_back(targets: Sequence[Any], values: Sequence[Any]) -> None:
    for target, value in zip(targets, values, strict=True):
        with torch.set_grad_enabled(value.requires_grad):
            target.copy_(value)


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():  # which, inside a backward pass, means create_graph=True
        raise FuseError("A fused function has no second derivative. Use the plain function with create_graph=True.")


class _Function(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Differentiable, pointers: list[int], *args: Any) -> tuple[Any, ...]:
        found = call.binding.compute(pointers, args)
        results, totals = found[: len(call.varying)], found[len(call.varying) :]
        ctx.call = call
        ctx.plain = [
            None if view else x.clone() if isinstance(x, torch.Tensor) else x
            for x, view in zip(args, call.binding.arguments, strict=True)
        ]
        ctx.save_for_backward(*[args[k] for k in call.saved], *totals)
        ctx.set_materialize_grads(False)  # a zero times an infinite derivative would be NaN
        if not all(call.varying):
            ctx.mark_non_differentiable(*[x for x, varies in zip(results, call.varying, strict=True) if not varies])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *result_gradients: Any) -> tuple[Any, ...]:
        refuse_second_derivative()
        args, saved = list(ctx.plain), ctx.saved_tensors
        for k, tensor in zip(ctx.call.saved, saved, strict=False):
            args[k] = tensor
        return None, None, *ctx.call.gradients(args, result_gradients, saved[len(ctx.call.saved) :])


@functools.cache
def _named(name: str) -> Any:
    """Traces, profiles and `grad_fn` show a Function by its class's name."""
    return type(name, (_Function,), {})


def restrided(x: Any, strides: tuple[int, ...]) -> Any:
    """The same elements with these strides. It copies only if it must."""
    if all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), strides, strict=True)):
        return x.as_strided(x.shape, strides)
    distinct, copy = (
        tuple(slice(None) if stride else slice(1) for stride in strides),
        x.new_empty_strided(x.shape, strides),
    )
    copy[distinct] = x[distinct]
    return copy
