"""The one way to see an array: an address, a shape and strides, with no copy."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from kgauge.errors import InputError
from kgauge.runtime.device import HOST
from kgauge.runtime.dtypes import DType


def is_jax(value: Any) -> bool:
    """JAX's arrays never change, and are computed later, from a thread and on a stream of JAX's own."""
    return hasattr(value, "block_until_ready")


class ArrayView(NamedTuple):
    pointer: int  # the address of element [0, 0, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements; may be zero or negative
    dtype: DType
    device: int
    readonly: bool = False
    owner: Any = None  # keeps the memory alive

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def byte_range(self) -> tuple[int, int]:
        """The lowest address that the view touches, and the one past the highest."""
        if 0 in self.shape:
            return self.pointer, self.pointer
        reach = [(n - 1) * stride * self.dtype.itemsize for n, stride in zip(self.shape, self.strides, strict=True)]
        low = self.pointer + sum(step for step in reach if step < 0)
        return low, self.pointer + sum(step for step in reach if step > 0) + self.dtype.itemsize


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return dense_strides(shape, range(len(shape)))


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Strides without gaps, for axes that `order` lists from the slowest to the fastest."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def element_strides(shape: Sequence[int], byte_strides: Sequence[int], itemsize: int) -> tuple[int, ...]:
    if any(stride % itemsize for n, stride in zip(shape, byte_strides, strict=True) if n > 1):
        raise InputError(
            f"An array's strides {tuple(byte_strides)} are no multiple of its {itemsize}-byte elements. Pass a copy."
        )
    return tuple(stride // itemsize for stride in byte_strides)


def device_name(device: int) -> str:
    return "the CPU" if device == HOST else f"cuda:{device}"


def common_device(views: Sequence[ArrayView]) -> int:
    """The device that all of `views` are on."""
    devices = sorted({view.device for view in views})
    if len(devices) > 1:
        places = " and ".join(map(device_name, devices))
        raise InputError(f"The arrays are on different devices: {places}. Move them to one device.")
    return devices[0]
