"""Special values of every dtype, and a comparison in units in the last place."""

import math

import ml_dtypes
import numpy as np

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
FLOAT8 = ["float8_e4m3fn", "float8_e5m2"]


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def special_values(name):
    dtype = dtype_of(name)
    if name == "bool":
        return np.array([False, True])
    if name in INTEGERS:
        info = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 8, 31, 33, 64, 100, -1, -2, -7, -100, info.min, info.min + 1, info.max - 1, info.max]
        return np.array([v for v in values if info.min <= v <= info.max], dtype)
    info = ml_dtypes.finfo(dtype)
    edges = [float(x) for x in (info.smallest_subnormal, info.smallest_normal, info.max)]
    magnitudes = [0, 0.1, 0.5, 0.999, 1, 1.5, 2, 2.5, 3, 6, 7.25, 21, 80, 300, math.inf, *edges]
    with np.errstate(all="ignore"):
        return np.array([math.nan, *magnitudes, *(-float(x) for x in magnitudes)]).astype(dtype)


def all_pairs(name, other=None):
    a, b = np.meshgrid(special_values(name), special_values(other or name), indexing="ij")
    return a.ravel(), b.ravel()


def to_library(array, library, device):
    if library == "numpy":
        return array
    if library == "cupy":
        import cupy

        return cupy.asarray(array)
    import torch

    return torch.from_numpy(array.copy().view(np.uint8)).view(getattr(torch, array.dtype.name)).to(device)


def mismatches(result, expected, *, ulps=0, atol=0.0, zero_signs=False):
    """The indexes at which `result` is off. `expected` may have a wider dtype."""
    if result.dtype.name in ("bool", *INTEGERS):
        return np.flatnonzero(result != expected)
    info = ml_dtypes.finfo(result.dtype)
    with np.errstate(all="ignore"):
        got, want, rounded = (
            x.astype(np.longdouble) for x in (_wide(result), _wide(expected), _wide(expected.astype(result.dtype)))
        )
        spacing = np.exp2(np.floor(np.log2(np.maximum(np.abs(want), float(info.smallest_normal))))) * float(info.eps)
        near = np.isfinite(want) & (np.abs(got - want) <= ulps * spacing + atol)
        fine = (got == rounded) | (np.isnan(got) & np.isnan(rounded)) | near
    if zero_signs:
        fine &= (want != 0) | (np.signbit(got) == np.signbit(want))
    return np.flatnonzero(~fine)


def _wide(array):
    return array.astype(np.float64)
