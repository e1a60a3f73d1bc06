"""Whether two results are the same, up to rounding. GPU arrays are compared where they are."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from kgauge.errors import InputError
from kgauge.runtime.arrays.host_copy import to_numpy
from kgauge.runtime.arrays.libraries import library_of
from kgauge.runtime.device import HOST
from kgauge.runtime.dtypes import BY_NAME
from kgauge.runtime.registry import platform_on
from kgauge.verify.elements import count_differing
from kgauge.verify.snapshots import settled_view

Check = Callable[[Any, Any], bool]
"""Takes a result and the expected one."""
CheckOption = Check | Literal[False] | None

_RTOL = {
    "float64": 1e-9,
    "float32": 1e-4,
    "float16": 4e-3,
    "bfloat16": 2e-2,
    "float8_e4m3fn": 0.13,
    "float8_e5m2": 0.26,
    "complex128": 1e-9,
    "complex64": 1e-4,
    "float": 1e-4,  # a Python float is most often the `.item()` of a float32
}


@dataclass(frozen=True)
class Close:
    rtol: float | None = None
    atol: float | None = None

    def __call__(self, result: Any, expected: Any) -> bool:
        return self.difference(result, expected) is None

    def difference(self, result: Any, expected: Any) -> str | None:
        """How `result` differs from `expected`, in words; None if it does not."""
        if isinstance(expected, Mapping):
            if not isinstance(result, Mapping) or result.keys() != expected.keys():
                return f"expected a dict with the keys {list(expected)}"
            parts = [(key, result[key], expected[key]) for key in expected]
        elif isinstance(expected, tuple | list):
            if not isinstance(result, tuple | list) or len(result) != len(expected):
                return f"expected a sequence of {len(expected)}"
            parts = [(index, got, want) for index, (got, want) in enumerate(zip(result, expected, strict=True))]
        else:
            return self._leaf_difference(result, expected)
        return next((f"[{key!r}]: {why}" for key, got, want in parts if (why := self.difference(got, want))), None)

    def _leaf_difference(self, result: Any, expected: Any) -> str | None:
        numeric = [bool(library_of(v)) or isinstance(v, numbers.Number | np.generic) for v in (result, expected)]
        if not all(numeric):
            same = not any(numeric) and result == expected
            return None if same else f"got {_brief(result)} where {_brief(expected)} was expected"
        shapes = [tuple(getattr(value, "shape", ())) for value in (result, expected)]
        if shapes[0] != shapes[1]:
            return f"the shape is {shapes[0]}, not {shapes[1]}"
        differing = self._count_on_device(result, expected)
        if differing is None:
            differing = self._count_on_host(result, expected)
        return f"{differing:,} of {int(np.prod(shapes[0])):,} values differ" if differing else None

    def _rtol_for(self, *dtypes: str) -> float | None:
        """None where values must be equal."""
        default = max(_RTOL.get(name, 0.0) for name in dtypes)
        if not default and self.rtol is None and self.atol is None:
            return None
        return default if self.rtol is None else self.rtol

    def _count_on_device(self, result: Any, expected: Any) -> int | None:
        if not (library_of(result) and library_of(expected)):
            return None
        (got, stream), (want, other) = settled_view(result), settled_view(expected)
        if got.device == HOST or got.device != want.device:
            return None
        if "o" in (got.dtype.kind, want.dtype.kind):
            if got.dtype != want.dtype or got.dtype.name.startswith("complex"):
                return None
            bits = BY_NAME[f"uint{got.dtype.bits}"]  # packed and block-scale formats must be equal
            got, want = got._replace(dtype=bits), want._replace(dtype=bits)
        if got.shape != want.shape:  # an array that only speaks a protocol may have no `shape`
            return max(got.size, want.size)
        if other != stream:
            platform_on(got.device).order(other, stream)
        return count_differing(got, want, self._rtol_for(got.dtype.name, want.dtype.name), self.atol, stream)

    def _count_on_host(self, result: Any, expected: Any) -> int:
        got, want = (to_numpy(value) if library_of(value) else np.asarray(value) for value in (result, expected))
        names = ["float" if type(v) is float else x.dtype.name for v, x in ((result, got), (expected, want))]
        got, want = (x.view(np.uint8) if x.dtype == bool else x for x in (got, want))  # poison is not True
        if (rtol := self._rtol_for(*names)) is None:
            return int(np.count_nonzero(got != want))
        with np.errstate(all="ignore"):
            got, want = (x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (got, want))
            # Another order of summation moves a value by a share of the typical magnitude, however small it is.
            finite = np.abs(want[np.isfinite(want)])
            atol = rtol * float((finite / max(finite.size, 1)).sum()) if self.atol is None else self.atol
            return int(np.count_nonzero(~np.isclose(got, want, rtol, atol, equal_nan=True)))


def refuse_bad_check(check: object) -> None:
    if not (check is None or check is False or callable(check)):
        raise InputError(f"check must be kg.close(), a function of two results or False, but is {check!r:.80}.")


def _brief(value: Any) -> str:
    return "an array" if library_of(value) else f"{value!r:.60}"


def close(*, rtol: float | None = None, atol: float | None = None) -> Close:
    """A check that passes where |result − expected| ≤ atol + rtol × |expected|, with NaN equal to NaN.

    By default `rtol` follows the dtype, `atol` is `rtol` × the mean magnitude, and integers must be equal.
    """
    if any(value is not None and not (isinstance(value, numbers.Real) and value >= 0) for value in (rtol, atol)):
        raise InputError(f"rtol and atol must be numbers that are not negative, but are {rtol!r} and {atol!r}.")
    return Close(rtol, atol)
