"""The ways in which elements combine into one. Every other reduction is written with these."""

import enum
import math
from typing import NamedTuple

from kgauge.runtime.dtypes import DType

COMBINERS = ("add", "multiply", "maximum", "minimum")
"""Rows of the operator table. A reduce node's value is one of them."""


class Level(enum.Enum):
    """How often a value changes in a kernel that reduces."""

    ELEMENT = enum.auto()
    GROUP = enum.auto()  # once for each short run of a row
    ROW = enum.auto()  # once for all the elements that the kernel's widest reduction combines
    PARTIAL = enum.auto()  # once for each block's share of a reduction, which a later kernel completes


class Total(NamedTuple):
    """The value of a "reduce" node in a kernel's graph."""

    combiner: str
    level: Level


def identity(combiner: str, dtype: DType) -> int | float:
    if combiner in ("add", "multiply"):
        return int(combiner == "multiply")
    if dtype.kind == "f":
        return math.inf if combiner == "minimum" else -math.inf
    lowest = -(1 << dtype.bits - 1) if dtype.kind == "i" else 0
    return lowest if combiner == "maximum" else 1 if dtype.kind == "b" else lowest + (1 << dtype.bits) - 1
