"""Turns Python values into a kernel's parameter bytes, and refuses those that do not fit."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from kgauge.errors import InputError
from kgauge.runtime.arrays.view import ArrayView
from kgauge.runtime.compile.signature import Parameter
from kgauge.runtime.platform import Buffer, Platform
from kgauge.runtime.tensor_maps import TensorMap

_CTYPES = (ctypes._SimpleCData, ctypes.Structure, ctypes.Union, ctypes.Array, ctypes._Pointer)


class _Mismatch(Exception):
    """Carries a description of the value that was given."""


def pack_arguments(name: str, parameters: Sequence[Parameter], values: Sequence[Any], on: Platform) -> list[bytes]:
    """Arrays among `values` have already become views."""
    if len(values) != len(parameters):
        takes = ", ".join(map(str, parameters)) or "nothing"
        raise InputError(f"Kernel {name} takes {len(parameters)} arguments ({takes}), but {len(values)} were given.")
    packed = []
    for index, (parameter, value) in enumerate(zip(parameters, values, strict=True)):
        try:
            packed.append(_pack(parameter, value, on))
        except _Mismatch as given:
            raise InputError(f"Argument {index} of kernel {name} must be {parameter}, but is {given}.") from None
    return packed


def _pack(parameter: Parameter, value: Any, platform: Platform) -> bytes:
    if isinstance(value, ArrayView):
        _check_array(parameter, value)
        return value.pointer.to_bytes(8, "little")
    if isinstance(value, np.generic):  # before float, which np.float64 derives from
        if value.dtype.kind in "biuf" and parameter.kind != "o" and not _same_family(value.dtype.kind, parameter.kind):
            raise _Mismatch(f"a {value.dtype.name}")
        return _sized(parameter, value.tobytes(), f"a {value.dtype.name}")
    if isinstance(value, int | float):
        return _pack_number(parameter, value)
    if value is None or isinstance(value, Buffer):
        if parameter.kind != "p":
            raise _Mismatch("None" if value is None else "a buffer")
        return (0 if value is None else value.pointer).to_bytes(8, "little")
    if isinstance(value, TensorMap):
        return _sized(parameter, platform.encode_tensor_map(value._spec), "a tensor map")
    is_float = isinstance(value, ctypes.c_float | ctypes.c_double)
    if isinstance(value, ctypes._SimpleCData) and parameter.kind != "o" and is_float != (parameter.kind == "f"):
        raise _Mismatch(f"a {type(value).__name__}")
    if isinstance(value, (bytes, bytearray, *_CTYPES)):
        return _sized(parameter, bytes(value), f"a {type(value).__name__}")
    if type(value).__name__.startswith("CUtensorMap"):  # from cuda-bindings
        return _sized(parameter, ctypes.string_at(value.getPtr(), 128), "a tensor map")
    raise _Mismatch(f"a {type(value).__name__}. Pass an array, a number, a NumPy scalar, a ctypes struct or bytes")


def _same_family(given: str, wanted: str) -> bool:
    return (given == "f") == (wanted == "f")


def _check_array(parameter: Parameter, view: ArrayView) -> None:
    if parameter.kind != "p":
        raise _Mismatch("an array")
    if view.readonly and parameter.writes:
        raise _Mismatch("a read-only array. Declare the parameter const, or pass an array that can be written")
    # Bytes, void and structs (float4, __half) may point to anything, and 16-bit floats often travel as shorts.
    if parameter.element_size <= 1 or (parameter.element_size == view.dtype.itemsize == 2):
        return
    if parameter.element_size != view.dtype.itemsize or not _same_family(view.dtype.kind, parameter.element_kind):
        raise _Mismatch(f"an array of {view.dtype}. Convert it, or view it as the right type")


def _pack_number(parameter: Parameter, value: int | float) -> bytes:
    try:
        if parameter.kind == "f":
            return struct.pack("<f" if parameter.size == 4 else "<d", value)
        if isinstance(value, int) and (parameter.kind in "iu" or (parameter.kind == "b" and value in (0, 1))):
            return value.to_bytes(parameter.size, "little", signed=parameter.kind == "i")
    except OverflowError:
        raise _Mismatch(f"{value}, which is out of its range") from None
    hint = {"p": ". For a raw address, pass a ctypes.c_void_p", "o": ". Pass a NumPy scalar or a ctypes struct"}
    raise _Mismatch(f"the {type(value).__name__} {value}{hint.get(parameter.kind, '')}")


def _sized(parameter: Parameter, data: bytes, description: str) -> bytes:
    if len(data) != parameter.size:
        raise _Mismatch(f"{description} of {len(data)} bytes")
    return data
