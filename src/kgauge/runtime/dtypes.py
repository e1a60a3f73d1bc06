"""Element types, named as NumPy and torch name them, and known without importing either."""

from typing import NamedTuple


class DType(NamedTuple):
    name: str
    kind: str  # "b" bool, "i" signed, "u" unsigned, "f" float, "o" anything else
    itemsize: int

    @property
    def bits(self) -> int:
        return 8 * self.itemsize

    def __str__(self) -> str:
        return self.name


BOOL = DType("bool", "b", 1)
INT8, INT16, INT32, INT64 = (DType(f"int{8 * size}", "i", size) for size in (1, 2, 4, 8))
UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{8 * size}", "u", size) for size in (1, 2, 4, 8))
FLOAT16, FLOAT32, FLOAT64 = (DType(f"float{8 * size}", "f", size) for size in (2, 4, 8))
BFLOAT16 = DType("bfloat16", "f", 2)
FLOAT8_E4M3 = DType("float8_e4m3fn", "f", 1)
FLOAT8_E5M2 = DType("float8_e5m2", "f", 1)

INTEGERS = (INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64)
FLOATS = (FLOAT8_E4M3, FLOAT8_E5M2, FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
BY_NAME = {dtype.name: dtype for dtype in (BOOL, *INTEGERS, *FLOATS)}


def dtype_named(name: str, itemsize: int) -> DType:
    return BY_NAME.get(name) or DType(name, "o", itemsize)
