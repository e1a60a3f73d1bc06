"""`fuse` on CuPy arrays."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import cupy

from kgauge.fusion.frontends.frontend import Refusal, Spec, plain_key
from kgauge.fusion.frontends.numpy.traced import TracedArray, apply
from kgauge.fusion.frontends.traced import NOT_POINTWISE
from kgauge.fusion.launch.numpy import ArrayFrontend
from kgauge.runtime.arrays.cupy import LIBRARY
from kgauge.runtime.arrays.numpy import from_numpy_dtype


class _History:
    """cupy.round and a few others take a stand-in only while they believe that cupy.fuse is tracing."""

    def call_ufunc(self, ufunc: Any, *args: Any, **kwargs: Any) -> Any:
        traced = next((x for x in args if isinstance(x, TracedArray)), None)
        if traced is None:
            with _fusing(None):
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
        raise Refusal(f"the reduction {kernel.name.removeprefix('cupy_')}", NOT_POINTWISE)


@contextlib.contextmanager
def _fusing(history: _History | None) -> Iterator[None]:
    state = vars(cupy._core._fusion_thread_local.thread_local)
    before = state.get("history"), state.get("is_new_fusing", False)
    state.update(history=history, is_new_fusing=history is not None)
    try:
        yield
    finally:
        state.update(history=before[0], is_new_fusing=before[1])


class CupyFrontend(ArrayFrontend):
    library = LIBRARY
    array_type = cupy.ndarray

    def sample(self, spec: Spec, device: int) -> Any:
        # Empty, so that nothing is compiled, launched or allocated. CuPy's results are in C order in any case.
        return self.library.allocate((0,), (1,), spec.dtype, device)

    def tracing(self) -> contextlib.AbstractContextManager[Any]:
        return _fusing(_History())

    def run_on_samples(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], device: int
    ) -> Any:
        with _fusing(None):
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
        return tuple(key), pointers

    def pointer_of(self, array: Any) -> int:
        return array.data.ptr  # type: ignore[no-any-return]


FRONTEND = CupyFrontend()
