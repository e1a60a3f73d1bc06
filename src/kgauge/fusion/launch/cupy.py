"""`fuse` on CuPy arrays."""

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import cupy

from kgauge.compat.cupy import fusing
from kgauge.fusion.frontends.frontend import Refusal, Spec, plain_key, repeats
from kgauge.fusion.frontends.numpy.traced import ArrayTracer, TracedArray, apply
from kgauge.fusion.frontends.traced import UNKNOWN_OPERATION
from kgauge.fusion.launch.numpy import ArrayFrontend
from kgauge.runtime.arrays.cupy import LIBRARY
from kgauge.runtime.arrays.numpy import from_numpy_dtype


class _History:
    """cupy.round and a few others take a stand-in only while they believe that cupy.fuse is tracing."""

    def call_ufunc(self, ufunc: Any, *args: Any, **kwargs: Any) -> Any:
        traced = next((x for x in args if isinstance(x, TracedArray)), None)
        if traced is None:
            with fusing(None):
                return ufunc(*args, **kwargs)
        plain = {
            "cupy_round": cupy.round,
            "cupy_clip": cupy.clip,
            "cupy_where": cupy.where,
            "cupy_real": cupy.real,
            "cupy_imag": cupy.imag,
        }
        if ufunc.name in plain:
            return apply(ufunc.name.removeprefix("cupy_"), plain[ufunc.name], *args, **kwargs)
        return traced.__cupy_override_elementwise_kernel__(ufunc, *args, **kwargs)

    def call_reduction(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        raise Refusal(f"the reduction {kernel.name.removeprefix('cupy_')}", UNKNOWN_OPERATION)


class _CupyTracer(ArrayTracer):
    def running(self) -> contextlib.AbstractContextManager[Any]:
        return fusing(_History())


class CupyFrontend(ArrayFrontend):
    tracer = _CupyTracer
    library = LIBRARY
    array_type = cupy.ndarray

    def sample(self, spec: Spec, device: int) -> Any:
        # Empty, so that nothing is compiled, launched or allocated. CuPy's results are in C order in any case.
        return self.library.allocate((0,), (1,), spec.dtype, device)

    def run_on_samples(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], device: int
    ) -> Any:
        with fusing(None):
            return function(*args, **kwargs)

    def describe(self, result: Any) -> Spec:
        return Spec(from_numpy_dtype(result.dtype), (), ())

    def signature(self, args: Sequence[Any]) -> tuple[Hashable, list[int]]:
        key: list[Any] = []
        pointers = []
        for x in args:
            if type(x) is self.array_type:
                memory = x.data
                pointers.append(pointer := memory.ptr)
                key += x.shape, x.strides, x.dtype, memory.device_id, pointer & 15
            else:
                pointers.append(0)
                key.append(plain_key(x))
        if len(set(pointers)) < len(pointers):
            key += repeats(args, pointers)
        return tuple(key), pointers

    def pointer_of(self, array: Any) -> int:
        return array.data.ptr  # type: ignore[no-any-return]


FRONTEND = CupyFrontend()
