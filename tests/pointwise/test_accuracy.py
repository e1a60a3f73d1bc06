"""The errors that the operator table states, against SciPy and NumPy in higher precision."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import special

import kgauge as kg
from kgauge.pointwise.operators import OPERATORS
from kgauge.runtime.host_copy import to_numpy

from special_values import dtype_of, mismatches, to_library


def gelu_tanh(x):
    return x * special.expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))


LIBM = "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
REFERENCES = {
    **{name: (getattr(torch, name), getattr(np, name)) for name in LIBM.split()},
    "rsqrt": (torch.rsqrt, lambda x: 1 / np.sqrt(x)),
    "erf": (torch.erf, special.erf),
    "erfc": (torch.erfc, special.erfc),
    "sigmoid": (torch.sigmoid, special.expit),
    "normal_cdf": (torch.special.ndtr, special.ndtr),
    "silu": (F.silu, lambda x: x * special.expit(x)),
    "gelu": (F.gelu, lambda x: x * special.ndtr(x)),
    "gelu_tanh": (lambda x: F.gelu(x, approximate="tanh"), gelu_tanh),
    "log_sigmoid": (F.logsigmoid, special.log_expit),
    "mish": (F.mish, lambda x: x * np.tanh(np.logaddexp(0, x))),
    "softplus": (F.softplus, lambda x: np.logaddexp(0, x)),
}


def failures(values, device, bound):
    results = kg.fuse(lambda x: {name: call(x) for name, (call, _) in REFERENCES.items()}, schedule="strided")(
        to_library(values, "torch", device)
    )
    found = []
    with np.errstate(all="ignore"):
        for name, (_, reference) in REFERENCES.items():
            got, want = to_numpy(results[name]), reference(values.astype(np.float64))
            found += [
                f"{name}({values[i]}) = {got[i]}, not {want[i]}" for i in mismatches(got, want, **bound(name))[:2]
            ]
    return found


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_is_within_one_ulp(device, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype_of(dtype))
    assert failures(values, device, lambda name: {"ulps": 1}) == []


def test_the_reference_covers_every_approximation():
    assert {op.name for op in OPERATORS.values() if op.fast} <= REFERENCES.keys()


def test_float32_is_within_the_stated_error(device):
    rng = np.random.default_rng(0)
    values = (rng.standard_normal(50_000) * 10.0 ** rng.uniform(-3, 2, 50_000)).astype(np.float32)

    def bound(name):
        op = OPERATORS[name]
        return {"ulps": op.ulps + 0.5, "atol": op.floor}

    assert failures(values, device, bound) == []
