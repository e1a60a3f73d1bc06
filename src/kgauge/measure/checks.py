"""Whether two results are the same, up to rounding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kgauge.errors import InputError
from kgauge.runtime.host_copy import to_numpy
from kgauge.runtime.libraries import library_of

Check = Callable[[Any, Any], bool]
"""Takes a result and the expected one."""

_RTOL = {
    "float64": 1e-9,
    "float32": 1e-4,
    "float16": 4e-3,
    "bfloat16": 2e-2,
    "float8_e4m3fn": 0.13,
    "float8_e5m2": 0.26,
}


@dataclass(frozen=True)
class Close:
    rtol: float | None = None
    atol: float | None = None

    def __call__(self, result: Any, expected: Any) -> bool:
        if isinstance(expected, dict):
            same_keys = isinstance(result, dict) and result.keys() == expected.keys()
            return same_keys and all(self(result[key], expected[key]) for key in expected)
        if isinstance(expected, tuple | list):
            return (
                isinstance(result, tuple | list) and len(result) == len(expected) and all(map(self, result, expected))
            )
        got, want = (to_numpy(value) if library_of(value) else np.asarray(value) for value in (result, expected))
        if got.shape != want.shape:
            return False
        default = max(_RTOL.get(got.dtype.name, 0.0), _RTOL.get(want.dtype.name, 0.0))
        if not default and self.rtol is None and self.atol is None:
            return bool(np.array_equal(got, want))
        got, want = (x.astype(np.float32 if x.itemsize < 4 else np.result_type(x, np.float32)) for x in (got, want))
        rtol = default if self.rtol is None else self.rtol
        # Another order of summation moves a value by a share of the typical magnitude, however small that value is.
        finite = np.abs(want[np.isfinite(want)])
        atol = self.atol if self.atol is not None else rtol * float(finite.mean(dtype=float)) if finite.size else 0.0
        return bool(np.allclose(got, want, rtol, atol, equal_nan=True))


def close(*, rtol: float | None = None, atol: float | None = None) -> Close:
    """A check that passes where |result − expected| ≤ atol + rtol × |expected|, with NaN equal to NaN.

    By default `rtol` follows the dtype, `atol` is `rtol` × the mean magnitude, and integers must be equal.
    """
    if any(value is not None and not value >= 0 for value in (rtol, atol)):
        raise InputError(f"rtol and atol cannot be negative, but are {rtol} and {atol}.")
    return Close(rtol, atol)
