"""`fuse` on CuPy arrays."""

from collections.abc import Hashable, Sequence
from typing import Any

import cupy

from kgauge.integrations.cupy_arrays import LIBRARY
from kgauge.integrations.numpy_arrays import from_numpy_dtype
from kgauge.integrations.numpy_frontend import ArrayFrontend
from kgauge.pointwise.frontend import Spec, plain_key


class CupyFrontend(ArrayFrontend):
    library = LIBRARY
    array_type = cupy.ndarray

    def sample(self, spec: Spec, device: int) -> Any:
        # Empty, so that nothing is compiled, launched or allocated. CuPy's results are in C order in any case.
        return self.library.allocate((0,), (1,), spec.dtype, device)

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
