"""Fused functions under torch's autograd."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from kgauge.errors import FuseError
from kgauge.fusion.frontends.frontend import Spec
from kgauge.fusion.launch import backward
from kgauge.fusion.launch.backward import Part
from kgauge.fusion.launch.binding import Binding
from kgauge.fusion.schedule.base import Knobs
from kgauge.runtime.arrays.view import ArrayView
from kgauge.runtime.bounded import BoundedDict

_Backward = Callable[[list[int], Sequence[Any]], list[Any]]


class Differentiable:
    """A binding whose `wanted` arguments need gradients."""

    def __init__(self, binding: Binding, wanted: frozenset[int]) -> None:
        self.binding, self.wanted = binding, wanted
        self.varying = backward.varying_results(binding.recording, wanted)
        # Only the inputs that the backward kernel reads are kept alive: none, for a sum.
        read = backward.arguments_read(backward.derive(binding, wanted, self.varying).recording)
        self.saved = sorted(k for k in read if k < len(binding.arguments))
        self._backwards: BoundedDict[Hashable, _Backward] = BoundedDict(8)

    def run(self, pointers: list[int], args: Sequence[Any]) -> Any:
        return self.binding.recording.rebuild(list(_Function.apply(self, pointers, *args)))

    def gradients(self, args: Sequence[Any], result_gradients: Sequence[Any]) -> list[Any]:
        """One for each argument, or None. In `args`, a tensor that was not saved may be None."""
        given = [
            x.resolve_neg() if x is not None and varies else None
            for x, varies in zip(result_gradients, self.varying, strict=True)
        ]
        values = [*args, *given]
        key, pointers = self.binding.frontend.signature(values)
        run = self._backwards.get(key) or self._backwards.put(key, self._plan_backward(values))
        return run(pointers, values)

    def _plan_backward(self, values: Sequence[Any]) -> _Backward:
        forward, frontend = self.binding, self.binding.frontend
        count = len(forward.arguments)
        recording, parts, reached = backward.derive(forward, self.wanted, [x is not None for x in values[count:]])
        specs = {
            k: Spec(view.dtype, view.shape, view.strides).dense()
            for k, view in enumerate(forward.arguments)
            if view and k in reached
        }
        outs = {part: ArrayView(0, part.spec.shape, part.spec.strides, part.spec.dtype, 0) for part in parts}
        written: dict[int, Callable[[], Any]] = {}
        for k, spec in specs.items():
            own = [part for part in parts if part.argument == k]
            if (targets := backward.direct_targets(own, spec)) is not None:
                outs.update(zip(own, targets, strict=True))
                allocate = frontend.allocator(spec, forward.device)
                written[k] = allocate if backward.covers(own, spec) else functools.partial(_zeroed, allocate)
        temporaries = [
            None if part.argument in written else frontend.allocator(part.spec, forward.device) for part in parts
        ]
        arguments = [frontend.library.view(x) if isinstance(x, torch.Tensor) else None for x in values]
        code = forward.options.code._replace(name=forward.options.code.name + "_backward")
        options = forward.options._replace(code=code, schedule="auto", knobs=Knobs())
        fixed = recording, frontend, forward.device, forward.info, options, arguments, [outs[part] for part in parts]
        launch = Binding(*fixed).launcher() if parts else None
        offsets = [outs[part].pointer for part in parts]

        def run(pointers: list[int], values: Sequence[Any]) -> list[Any]:
            found = {k: allocate() for k, allocate in written.items()}
            held = [make() if make else found[part.argument] for part, make in zip(parts, temporaries, strict=True)]
            if launch:
                launch(pointers, values, [x.data_ptr() + offset for x, offset in zip(held, offsets, strict=True)])
            for part, tensor in zip(parts, held, strict=True):
                if part.argument not in written:
                    found[part.argument] = _accumulate(found.get(part.argument), specs[part.argument], part, tensor)
            return [found.get(k) for k in range(count)]

        return run


def _zeroed(allocate: Callable[[], Any]) -> Any:
    return allocate().zero_()


def _accumulate(total: Any, spec: Spec, part: Part, values: Any) -> Any:
    """Sum `values` over the axes along which the argument was broadcast, and add that to its gradient."""
    strides = part.view.strides(spec.strides)
    spread = [axis for axis, stride in enumerate(strides) if stride == 0 and part.view.shape[axis] != 1]
    summed = values.sum(spread, keepdim=True, dtype=values.dtype) if spread else values
    fresh = total is None
    if fresh:
        total = summed.new_empty_strided(spec.shape, spec.strides)
    target = total.as_strided(summed.shape, strides, part.view.offset(spec.strides))
    if fresh and summed.numel() == total.numel():
        if all(n == 1 or a == b for n, a, b in zip(summed.shape, summed.stride(), strides, strict=True)):
            return summed.as_strided(spec.shape, spec.strides)
        target.copy_(summed)
    else:
        if fresh:
            total.zero_()
        target.add_(summed)
    return total


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():  # which, inside a backward pass, means create_graph=True
        raise FuseError("A fused function has no second derivative. Use the plain function with create_graph=True.")


class _Function(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Differentiable, pointers: list[int], *args: Any) -> tuple[Any, ...]:
        results = call.binding.recording.flatten(call.binding.run(pointers, args))
        ctx.call, ctx.plain = (
            call,
            [None if view else arg for arg, view in zip(args, call.binding.arguments, strict=True)],
        )
        ctx.save_for_backward(*[args[k] for k in call.saved])
        ctx.set_materialize_grads(False)  # a zero times an infinite derivative would be NaN
        if not all(call.varying):
            ctx.mark_non_differentiable(*[x for x, varies in zip(results, call.varying, strict=True) if not varies])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *result_gradients: Any) -> tuple[Any, ...]:
        refuse_second_derivative()
        args = list(ctx.plain)
        for k, tensor in zip(ctx.call.saved, ctx.saved_tensors, strict=True):
            args[k] = tensor
        return None, None, *ctx.call.gradients(args, result_gradients)
