"""A kernel's parameter types, as <kgauge/signature.cuh> has the compiler describe them."""

from collections.abc import Sequence
from typing import NamedTuple

_KINDS = "obiufp"  # in the order of kg::signature::Kind


class Parameter(NamedTuple):
    kind: str  # as DType.kind, or "p" for a pointer
    size: int
    element_kind: str  # of what a pointer points to
    element_size: int
    writes: bool  # a pointer to something that is not const

    def __str__(self) -> str:
        if self.kind == "p":
            return f"a pointer to {_type_name(self.element_kind, self.element_size)}"
        return _type_name(self.kind, self.size)


def parse_signature(codes: Sequence[int]) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(_KINDS[code & 7], code >> 16, _KINDS[code >> 3 & 7], code >> 7 & 511, bool(code >> 6 & 1))
        for code in codes
    )


def _type_name(kind: str, size: int) -> str:
    numbers = {"i": "int", "u": "uint", "f": "float"}
    if kind in numbers:
        return f"{numbers[kind]}{8 * size}"
    return {"b": "bool", "p": "a pointer"}.get(kind, f"a struct of {size} bytes" if size else "void")
