"""The errors that the operator table states, against SciPy and NumPy in higher precision."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import special

import kgauge as kg
from kgauge.fusion.frontends.frontend import Spec
from kgauge.fusion.frontends.recording import Result
from kgauge.fusion.ir.operators import OPERATORS
from kgauge.fusion.ir.tensors import Ref
from kgauge.runtime.arrays.host_copy import to_numpy

from special_values import dtype_of, mismatches, to_library


def gelu_tanh(x):
    return x * special.expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))


def at_least_float32(x):
    return x.float() if x.itemsize == 2 else x


def sinc(x):
    nearest = np.rint(x)
    return np.where(x == 0, 1, np.sin(np.pi * (x - nearest)) * (1 - nearest % 2 * 2) / (np.pi * x))


LIBM = "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
REFERENCES = {
    **{name: (getattr(torch, name), getattr(np, name)) for name in LIBM.split()},
    "rsqrt": (torch.rsqrt, lambda x: 1 / np.sqrt(x)),
    "erf": (torch.erf, special.erf),
    "erfc": (torch.erfc, special.erfc),
    "sigmoid": (torch.sigmoid, special.expit),
    "erfinv": (torch.erfinv, special.erfinv),
    "erfcx": (lambda x: torch.special.erfcx(at_least_float32(x)).to(x.dtype), special.erfcx),
    "normal_quantile": (lambda x: torch.special.ndtri(at_least_float32(x)).to(x.dtype), special.ndtri),
    "lgamma": (torch.lgamma, lambda x: special.gammaln(np.where(np.isinf(x), np.inf, x))),
    "digamma": (torch.digamma, special.digamma),
    "bessel_i0": (torch.i0, lambda x: np.where(np.isinf(x), np.nan, special.i0(x))),
    "bessel_i1": (torch.special.i1, lambda x: np.where(np.isinf(x), np.nan, special.i1(x))),
    "sinc": (torch.sinc, sinc),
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
    assert failures(values, device, lambda name: {"ulps": 1, "atol": OPERATORS[name].floor * (name == "lgamma")}) == []


def test_the_reference_covers_every_approximation():
    assert {op.name for op in OPERATORS.values() if op.fast} <= {*REFERENCES, "normal_cdf"}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_approximations_beside_a_reduction_are_within_one_ulp(device, dtype):
    names = [op.name for op in OPERATORS.values() if op.fast and op.name in REFERENCES]
    references = {name: REFERENCES[name] for name in names} | {
        "divide": (lambda x: x / torch.full_like(x[:, :1], 50), lambda x: x / 50)
    }
    values = np.arange(2**16, dtype=np.uint16).view(dtype_of(dtype)).reshape(-1, 256)
    x = to_library(values, "torch", device)
    fused = kg.fuse(lambda x: (x.sum(-1), *(call(x.float()).to(x.dtype) for call, _ in references.values())))
    source = fused.plan(x).source
    assert all(f"= kg::{name}(" in source for name in ("fast_divide", "fast_sigmoid"))
    with np.errstate(all="ignore"):
        for (name, (_, reference)), got in zip(references.items(), fused(x)[1:], strict=True):
            assert not len(mismatches(to_numpy(got).ravel(), reference(values.astype(np.float64)).ravel(), ulps=1)), (
                name
            )


SHOWS_AN_ERROR = {
    "a float32 result": lambda y: y,
    "a difference": lambda y: (1 - y).bfloat16(),
    "a sum of its own": lambda y: y.sum(-1).bfloat16(),
    "a second use": lambda y: (y.bfloat16(), 2 * y),
    "rounding to an integer": lambda y: (100 * y).bfloat16().round(),
    "a comparison": lambda y: y.bfloat16() > 0.5,
    "the place of a maximum": lambda y: y.bfloat16().argmax(-1),
    "float8": lambda y: y.bfloat16().to(torch.float8_e4m3fn),
}


@pytest.mark.parametrize("use", SHOWS_AN_ERROR)
def test_float32_is_not_approximated_where_it_could_show(use):
    def function(x):
        return SHOWS_AN_ERROR[use](x.sigmoid() / x.sum(-1, keepdim=True))

    source = kg.fuse(function).plan(torch.empty(4, 256), target="H100").source
    assert all(f"= {name}(" in source for name in ("kg::sigmoid", "kg::divide"))


def test_nothing_is_approximated_with_eager_rounding():
    def function(x):
        return (x.sigmoid().float() / x.sigmoid().sum(-1, keepdim=True)).bfloat16()

    x = torch.empty(4, 256, dtype=torch.bfloat16)
    once, eager = (kg.fuse(function, rounding=rounding).plan(x, target="H100").source for rounding in ("once", "eager"))
    for call in ("= kg::fast_sigmoid(", "= kg::fast_divide("):
        assert call in once and call not in eager


def spread_values(seed):
    rng = np.random.default_rng(seed)
    return (rng.standard_normal(50_000) * 10.0 ** rng.uniform(-3, 2, 50_000)).astype(np.float32)


def stated_error(name):
    return {"ulps": OPERATORS[name].ulps + 0.5, "atol": OPERATORS[name].floor}


def test_float32_is_within_the_stated_error(device):
    assert failures(spread_values(0), device, stated_error) == []


def lerp_reference(start, end):
    return start + np.float64(np.float32(0.3)) * (end - start)


OTHER_REFERENCES = {
    "power": (lambda a, b: a.abs() ** b, lambda a, b: abs(a) ** b),
    "scalar_power": (lambda a, b: a**3, lambda a, b: a**3),
    "hypot": (torch.hypot, np.hypot),
    "logaddexp": (torch.logaddexp, np.logaddexp),
    "atan2": (torch.atan2, np.arctan2),
    "lerp": (lambda a, b: torch.lerp(a, b, 0.3), lerp_reference),
    "elu": (lambda a, b: F.elu(a, 1.5), lambda a, b: np.where(a > 0, a, 1.5 * np.expm1(a))),
    "hardsigmoid": (lambda a, b: F.hardsigmoid(a), lambda a, b: np.clip(a + 3, 0, 6) / 6),
    "hardswish": (lambda a, b: F.hardswish(a), lambda a, b: a * np.clip(a + 3, 0, 6) / 6),
}


def test_operators_of_several_operands_are_within_the_stated_error(device):
    a, b = spread_values(1), spread_values(2)
    fused = kg.fuse(lambda a, b: {name: call(a, b) for name, (call, _) in OTHER_REFERENCES.items()}, schedule="strided")
    results, found = fused(to_library(a, "torch", device), to_library(b, "torch", device)), []
    for name, (_, reference) in OTHER_REFERENCES.items():
        with np.errstate(all="ignore"):
            got, want = to_numpy(results[name]), reference(a.astype(np.float64), b.astype(np.float64))
        bound = stated_error(name)
        if OPERATORS[name].cancels:
            bound = {"atol": bound["ulps"] * np.spacing(np.maximum(abs(a), abs(b)))}
        off = mismatches(got, want, **bound)
        found += [f"{name}({a[i]}, {b[i]}) = {got[i]}, not {want[i]}" for i in off[:2]]
    assert found == []


@pytest.mark.parametrize("library", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])  # torch has no cbrt
def test_cbrt_is_within_the_stated_error(library):
    values = spread_values(0)
    got = to_numpy(kg.fuse(np.cbrt)(to_library(values, library, None)))
    assert not len(mismatches(got, np.cbrt(values.astype(np.float64)), **stated_error("cbrt")))


@pytest.mark.parametrize("library", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])  # torch's is 1 + erf
def test_the_normal_distribution_is_within_the_stated_error(library):
    ndtr = special.ndtr if library == "numpy" else pytest.importorskip("cupyx.scipy.special").ndtr
    values = spread_values(0)
    got = to_numpy(kg.fuse(lambda x: ndtr(x))(to_library(values, library, None)))
    assert not len(mismatches(got, special.ndtr(values.astype(np.float64)), **stated_error("normal_cdf")))


def test_the_exponential_of_a_softmax_is_within_the_stated_error(device):
    x = torch.stack((torch.zeros(4096), -torch.logspace(-8, 2, 4096)), 1).to(device)
    fused = kg.fuse(lambda x: x.logsumexp(1))
    recording, frontend = (binding := fused._bind((x,), None, 0)[0]).recording, binding.frontend
    (index,) = (k for k, node in enumerate(recording.graph.nodes) if node.op == "softmax_exp")
    node = recording.graph.nodes[index]
    terms = Result(Ref(index, node.shape, node.strides), Spec(node.dtype, node.shape, node.strides))
    got = binding.varied(dataclasses.replace(recording, results=[terms])).run(frontend.signature((x,))[1], (x,))
    assert not len(
        mismatches(to_numpy(got).ravel(), np.exp(to_numpy(x).ravel().astype(np.float64)), **stated_error("softmax_exp"))
    )


def test_every_stated_error_has_a_reference():
    assert {op.name for op in OPERATORS.values() if op.ulps} <= {
        *REFERENCES,
        *OTHER_REFERENCES,
        "cbrt",
        "normal_cdf",
        "softmax_exp",
    }
