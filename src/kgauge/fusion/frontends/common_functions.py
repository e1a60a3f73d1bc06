"""Meanings that torch, NumPy and CuPy share."""

import operator
from typing import Any

from kgauge.fusion.frontends.expressions import Expr, Wide
from kgauge.fusion.frontends.frontend import Refusal


def clamp(x: Any, low: Any, high: Any) -> Expr:
    if low is None:
        return Expr("positive", x) if high is None else Expr("minimum", x, high)
    return Expr("maximum", x, low) if high is None else Expr("clamp", x, low, high)


def round_to_decimals(x: Any, decimals: int) -> Expr:
    places = operator.index(decimals)
    if places == 0 or (places > 0 and x._spec.dtype.kind != "f"):
        return Expr("round", x)
    if x._spec.dtype.kind != "f":
        raise Refusal("rounding an integer to tens", "Use floor division.")
    there, back = ("multiply", "divide") if places > 0 else ("divide", "multiply")
    scale = Wide(10.0 ** abs(places))
    return Expr(back, Expr("round", Expr(there, x, scale)), scale)
