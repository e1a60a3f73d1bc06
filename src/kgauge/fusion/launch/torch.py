"""How a fused function is called on tensors."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from kgauge.compat import torch as compat
from kgauge.errors import FuseError, InputError
from kgauge.fusion.frontends.frontend import Spec, plain_key, repeats
from kgauge.fusion.frontends.torch.tracer import TensorTracer
from kgauge.fusion.ir.graph import CastRule
from kgauge.fusion.launch.binding import Binding, Runner
from kgauge.fusion.launch.calls import CallingFrontend
from kgauge.runtime import observer
from kgauge.runtime.arrays.nested import mapped
from kgauge.runtime.arrays.numpy import elements_spanned
from kgauge.runtime.arrays.torch import LIBRARY, to_torch_dtype, torch_device
from kgauge.runtime.arrays.view import ArrayView
from kgauge.runtime.device import HOST
from kgauge.runtime.dtypes import DType

_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter
_any_autocast, _dual_level = compat.autocast_reader(), compat.dual_level_reader()
_grad_enabled, _inference, _default_dtype = (
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.get_default_dtype,
)


def _signature(args: Sequence[Any]) -> tuple[Hashable, list[int]]:
    key: list[Any] = [
        _any_autocast() and FRONTEND.autocast(),
        _default_dtype(),
        _dual_level(),
        _grad_enabled() or _inference() * 2,
    ]
    pointers: list[int] = []
    for x in args:
        kind = type(x)
        if kind is _Tensor or kind is _Parameter:
            if (pointer := x.data_ptr()) in pointers:
                key += repeats(args[: len(pointers) + 1], [*pointers, 1])
            pointers.append(pointer)
            key += (
                kind,
                x.shape,
                x.stride(),
                x.dtype,
                x.get_device(),
                pointer & 15 if pointer else None,
                x.is_neg(),
                x.requires_grad and 1 + x.is_leaf,
            )
        else:
            pointers.append(0)
            key.append(plain_key(x))
    return tuple(key), pointers


class TorchFrontend(CallingFrontend):
    library = LIBRARY
    tracer = TensorTracer
    signature = staticmethod(_signature)
    pointer_of = staticmethod(torch.Tensor.data_ptr)

    def sample(self, spec: Spec, device: int) -> Any:
        count = elements_spanned(spec.shape, spec.strides)
        return torch.ones(count, dtype=to_torch_dtype(spec.dtype), device="cpu").as_strided(spec.shape, spec.strides)

    def run_on_samples(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], device: int
    ) -> Any:
        try:
            return function(*args, **kwargs)
        except NotImplementedError:
            if device == HOST:
                raise
        # torch's GPU kernels take a few dtypes that its CPU kernels do not.
        args, kwargs = mapped((args, kwargs), lambda x: x.to(torch_device(device)) if isinstance(x, _Tensor) else x)
        return function(*args, **kwargs)

    def autocast(self) -> tuple[Any, ...]:
        return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda"))

    def mode(self) -> Hashable:
        return str(torch.get_default_dtype())

    def promote(self, *operands: Any) -> Any:
        return operands[0] if len(operands) == 1 else torch.empty((), dtype=torch.result_type(*operands), device="cpu")

    @functools.cache  # noqa: B019  (there is one frontend)
    def cast_rule(self, dtype: DType) -> CastRule:
        huge = torch.tensor(1e30, dtype=torch.float32, device="cpu").to(to_torch_dtype(dtype))
        return CastRule(saturates=dtype.bits == 8 and math.isfinite(huge.item()))

    @functools.cache  # noqa: B019
    def compares_exactly(self) -> bool:
        return bool(torch.zeros(1, dtype=torch.uint8, device="cpu") < 256)

    def check_argument(self, array: Any) -> None:
        if type(array) not in (_Tensor, _Parameter):
            raise InputError(f"A {type(array).__name__} has arithmetic of its own. Pass a plain tensor.")

    def allocator(self, spec: Spec, device: int) -> Callable[[], Any]:
        dtype = to_torch_dtype(spec.dtype)
        direct = compat.direct_allocator()
        if direct and device != HOST and torch.cuda.device_count() == 1:
            return functools.partial(direct, spec.shape, spec.strides, dtype)
        return functools.partial(
            torch.empty_strided, spec.shape, spec.strides, dtype=dtype, device=torch_device(device)
        )

    def stream_getter(self, device: int) -> Callable[[], int]:
        return int if device == HOST else functools.partial(compat.stream_reader(), device)

    def strided(self, array: Any, view: ArrayView) -> Any:
        whole = array.detach().view(to_torch_dtype(view.dtype))
        return whole.as_strided(view.shape, view.strides, whole.storage_offset() + view.pointer // view.dtype.itemsize)

    def seed(self, device: int, *, fresh: bool = True) -> Any:
        # torch's own draw follows its seed, a checkpoint's saved state, and each replay of a graph.
        where: dict[str, Any] = {"dtype": torch.int64, "device": torch_device(device)}
        return torch.randint(-(2**63), 2**63 - 1, (1,), **where) if fresh else torch.zeros(1, **where)

    def likeness(self, arrays: Sequence[Any]) -> Callable[..., bool] | None:
        return compat.likeness_check(arrays)

    def mark_written(self, arrays: Sequence[Any]) -> None:
        if not _inference() and any(map(_Tensor.is_inference, arrays)):
            raise InputError("An inference tensor may be changed only in inference_mode. Pass a clone.")
        compat.increment_versions(arrays)

    def runner(self, binding: Binding, args: Sequence[Any]) -> Runner:
        if torch.jit.is_tracing():
            raise FuseError("torch.jit.trace cannot see a fused function. Use torch.compile.")
        count = len(binding.arguments) - binding.recording.draws
        if binding.outs and (
            binding.recording.gradients or (_grad_enabled() and any(x.requires_grad for x in args[count:]))
        ):
            raise FuseError("out= cannot record gradients. Use the returned result, or call under torch.no_grad().")
        if binding.recording.gradients:
            from kgauge.fusion.launch.autograd import Differentiable

            run: Runner = Differentiable(binding).run
        else:
            run = functools.partial(self._run_writing, binding.run, binding.written) if binding.written else binding.run
        if binding.recording.draws:
            run = functools.partial(self._run_seeded, run, count, binding.device)
        return functools.partial(_run_unless_dual, run) if _dual_level() >= 0 else run

    def _run_writing(self, run: Runner, written: Sequence[int], pointers: list[int], args: Sequence[Any]) -> Any:
        self.mark_written([args[k] for k in written])
        return run(pointers, args)

    def _run_seeded(self, run: Runner, at: int, device: int, pointers: list[int], args: Sequence[Any]) -> Any:
        seed = self.seed(device)
        return run([*pointers[:at], seed.data_ptr(), *pointers[at:]], (*args[:at], seed, *args[at:]))

    def shortcut(self, binding: Binding, args: Sequence[Any]) -> Callable[[Sequence[Any]], Any] | None:
        launch, count, dtype, pointer_of = binding.plain_launch(), len(args), _default_dtype(), self.pointer_of
        recording, grad = binding.recording, _grad_enabled()
        if (
            not launch
            or recording.gradients
            or recording.draws
            or _any_autocast()
            or any(x.data_ptr() & 15 for x in args)
        ):
            return None
        if not (alike := self.likeness(args)):
            return None
        allocate, stream = (
            self.allocator(binding.recording.results[0].spec, binding.device),
            self.stream_getter(binding.device),
        )

        def call(args: Sequence[Any]) -> Any:
            if len(args) != count or not alike(*args) or _default_dtype() is not dtype or _any_autocast():
                return None
            if observer.current is not None or _dual_level() >= 0 or _grad_enabled() is not grad:
                return None
            pointers = []
            for x in args:
                pointer = x.data_ptr()
                if pointer & 15 or not pointer:
                    return None
                pointers.append(pointer)
            result = allocate()
            launch(stream(), *pointers, pointer_of(result))
            return result

        return call


def _run_unless_dual(run: Runner, pointers: list[int], args: Sequence[Any]) -> Any:
    if any(isinstance(x, _Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in args):
        raise FuseError("A fused function has no forward-mode derivative. Use the plain function.")
    return run(pointers, args)


FRONTEND = TorchFrontend()
