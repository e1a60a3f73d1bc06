"""Writes docs/operators.md from the operator table. A test fails when the page is out of date."""

import textwrap
from pathlib import Path

import numpy as np

from kgauge.fusion.frontends.numpy.functions import NUMPY_FUNCTIONS
from kgauge.fusion.frontends.numpy.reductions import FUNCTIONS
from kgauge.fusion.frontends.torch.compound import COMPOUND
from kgauge.fusion.frontends.torch.elementwise import ELEMENTWISE
from kgauge.fusion.frontends.torch.indexing import INDEXING
from kgauge.fusion.frontends.torch.random import RANDOM
from kgauge.fusion.frontends.torch.structural import STRUCTURAL
from kgauge.fusion.frontends.torch.tracer import REDUCING
from kgauge.fusion.ir.operators import OPERATORS, Kind

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
HEAD = """# Operators

`python scripts/operator_table.py` writes this page from the code.

The error is that of float32 results, in units in the last place (ulp); 0 means exact or correctly rounded. Most bounds
are those of CUDA's math library. A float16 or bfloat16 result of one operator is within 1 ulp. "Fast" operators use a
hardware approximation for 16-bit results, inside that bound. The operands of an operator that "jumps" are first
rounded as eager would round them.

| Operator | Operands | Types | Error | Notes |
|---|---:|---|---|---|
"""
TAIL = """
## Library functions

All of Python's arithmetic, bitwise and comparison operators work on every library's arrays.

**torch.** Any function, method or module works if torch carries it out with views and with these ATen operators, in
place or not. So do the many that torch itself builds from them, such as `square`, `isclose`, `pad`, `dropout`,
`softmax`, `layer_norm`, `rms_norm`, `normalize` and `cross_entropy`.

Elementwise: {elementwise}

Making and moving: {structural}

Reductions, norms and losses: {reducing}

Random: {random}

**NumPy and CuPy**, with their array API aliases; also SciPy's `erf`, `erfc`, `erfcx`, `erfinv`, `expit`, `gammaln`,
`digamma`, `ndtr` and `ndtri`:

{numpy}

Reductions, as functions and as methods: {array_reductions}; and `reduce` of the matching ufuncs.

Slices, transposes, `reshape`, `split`, `flip`, `concatenate` and `stack` work too. On CuPy arrays, call `nan_to_num`,
`concatenate`, `stack` and the `*_like` functions through `numpy`, since CuPy's own cannot be traced.
"""


def row(op):
    types = ", ".join(name for name, code in (("float", op.cuda), ("integer", op.integer)) if code)
    error = f"{op.ulps:g} ulp" + (f" + {op.floor:g}" if op.floor else "") if op.cuda else ""
    error += " of the largest operand" * op.cancels
    notes = [note for note, applies in (("fast", op.fast), ("jumps", op.kind in (Kind.STEP, Kind.TEST))) if applies]
    return f"| `{op.name}` | {op.arity} | {types} | {error} | {', '.join(notes)} |\n"


def listed(names):
    known = sorted({name.rstrip("_") for name in names if not name.startswith("_") and not name.endswith("backward")})
    return textwrap.fill(", ".join(f"`{name}`" for name in known), 100)


def page():
    tables = {"elementwise": ELEMENTWISE | COMPOUND, "structural": STRUCTURAL | INDEXING, "random": RANDOM}
    tables |= {"reducing": REDUCING, "array_reductions": FUNCTIONS}
    tables["numpy"] = [name for name in NUMPY_FUNCTIONS if hasattr(np, name) or hasattr(np.ndarray, name)]
    return HEAD + "".join(map(row, OPERATORS.values())) + TAIL.format(**{k: listed(v) for k, v in tables.items()})


if __name__ == "__main__":
    PAGE.write_text(page())
