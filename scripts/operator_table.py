"""Writes docs/operators.md from the operator table. A test fails when the page is out of date."""

import textwrap
from pathlib import Path

import numpy as np
import torch

from kgauge.fusion.frontends.numpy.functions import NUMPY_FUNCTIONS
from kgauge.fusion.frontends.torch.functions import FUNCTIONS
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
## Spellings

All of Python's arithmetic, bitwise and comparison operators work on every library's arrays.

**torch**, as functions, methods, `torch.nn.functional` and `torch.special`:

{torch}

**NumPy and CuPy**, with their array API aliases; also SciPy's `erf`, `erfc`, `expit` and `ndtr`:

{numpy}

On CuPy arrays, call `nan_to_num` and the `*_like` functions through `numpy`, since CuPy's own cannot be traced.
"""


def row(op):
    types = ", ".join(name for name, code in (("float", op.cuda), ("integer", op.integer)) if code)
    error = f"{op.ulps:g} ulp" + (f" + {op.floor:g}" if op.floor else "") if op.cuda else ""
    error += " of the largest operand" * op.cancels
    notes = [note for note, applies in (("fast", op.fast), ("jumps", op.kind in (Kind.STEP, Kind.TEST))) if applies]
    return f"| `{op.name}` | {op.arity} | {types} | {error} | {', '.join(notes)} |\n"


def names(spellings, *namespaces):
    known = [
        name for name in sorted(spellings) if not name.startswith("_") and any(hasattr(n, name) for n in namespaces)
    ]
    return textwrap.fill(", ".join(f"`{name}`" for name in known), 120)


def page():
    spelt_in_torch = [*FUNCTIONS, "glu", "logsigmoid", "prelu", "softsign", "tanhshrink"]
    in_torch = names(spelt_in_torch, torch, torch.Tensor, torch.special, torch.nn.functional)
    rows = "".join(map(row, OPERATORS.values()))
    return HEAD + rows + TAIL.format(torch=in_torch, numpy=names(NUMPY_FUNCTIONS, np, np.ndarray))


if __name__ == "__main__":
    PAGE.write_text(page())
