"""`fuse` on NumPy arrays, and what CuPy shares with them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kgauge.errors import InputError
from kgauge.fusion.frontends.frontend import Spec, plain_key, repeats
from kgauge.fusion.frontends.numpy.traced import ArrayTracer
from kgauge.fusion.ir.graph import CastRule
from kgauge.fusion.launch.binding import Binding, Runner
from kgauge.fusion.launch.calls import CallingFrontend
from kgauge.runtime.arrays.host_copy import to_numpy_dtype
from kgauge.runtime.arrays.numpy import LIBRARY, elements_spanned
from kgauge.runtime.dtypes import DType


class ArrayFrontend(CallingFrontend):
    tracer = ArrayTracer
    array_type: type

    def promote(self, *operands: Any) -> Any:
        return operands[0] if len(operands) == 1 else operands[0] + operands[1]

    def compares_exactly(self) -> bool:
        return True

    def check_argument(self, array: Any) -> None:
        if type(array) is not self.array_type and not isinstance(array, np.memmap):
            raise InputError(f"A {type(array).__name__} has arithmetic of its own. Pass a plain array.")

    @functools.cache  # noqa: B019  (there is one frontend for each library)
    def cast_rule(self, dtype: DType) -> CastRule:
        # Just above the midpoint between 1 and the next value: by way of float32 it becomes a tie, and rounds down.
        mantissa_bits = {"float16": 10, "bfloat16": 7, "float8_e4m3fn": 3, "float8_e5m2": 2}[dtype.name]
        with np.errstate(all="ignore"):
            huge, near_tie = np.array([1e30, 1 + 2.0 ** -(mantissa_bits + 1) + 2.0**-40]).astype(to_numpy_dtype(dtype))
        return CastRule(saturates=math.isfinite(huge), direct=float(near_tie) > 1 and self.library.name == "numpy")


class NumpyFrontend(ArrayFrontend):
    library = LIBRARY
    array_type = np.ndarray

    def sample(self, spec: Spec, device: int) -> Any:
        memory = np.ones(elements_spanned(spec.shape, spec.strides) + 1, to_numpy_dtype(spec.dtype))
        return np.ndarray(
            spec.shape, memory.dtype, memory.view(np.uint8), 0, [s * memory.itemsize for s in spec.strides]
        )

    def describe(self, result: Any) -> Spec:
        return super().describe(np.asarray(result))

    def signature(self, args: Sequence[Any]) -> tuple[Any, list[int]]:
        pointers = [self.pointer_of(x) if issubclass(type(x), np.ndarray) else 0 for x in args]
        key = [
            (type(x), x.shape, x.strides, x.dtype, x.flags.writeable, pointer & 15) if pointer else plain_key(x)
            for x, pointer in zip(args, pointers, strict=True)
        ]
        return (*key, *repeats(args, pointers)), pointers

    def pointer_of(self, array: Any) -> int:
        return int(array.__array_interface__["data"][0])

    def runner(self, binding: Binding, args: Sequence[Any]) -> Runner:
        recording = binding.recording
        if binding.outs or all(result.spec.shape for result in recording.results):
            return binding.run
        # NumPy gives a 0-d result as a scalar.
        return lambda pointers, args: recording.rebuild(
            [x if x.ndim else x[()] for x in binding.compute(pointers, args)], args
        )


FRONTEND = NumpyFrontend()
