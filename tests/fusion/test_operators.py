"""Every operator on every dtype's special values, against the arrays' own library."""

import contextlib
import operator
import warnings

import numpy as np
import pytest
import torch
from scipy import special

import kgauge as kg
from kgauge.fusion.frontends.numpy.functions import NUMPY_FUNCTIONS
from kgauge.fusion.ir.operators import OPERATORS
from kgauge.runtime.arrays.host_copy import to_numpy

from special_values import FLOAT8, FLOATS, INTEGERS, all_pairs, dtype_of, mismatches, special_values, to_library
from torch_calls import CALLS

DIVISIONS = ("div", "mod", "remainder", "reciprocal")
EXACT_ZEROS = ("neg", "abs", "copysign", "floor", "ceil", "trunc", "round", "rint", "mul", "sqrt")


def supported(calls, a, b):
    """What the library itself gives for each call that it accepts."""
    expected = {}
    for name, call in calls.items():
        with contextlib.suppress(TypeError, RuntimeError, ValueError, OverflowError, AttributeError):
            expected[name] = call(a, b)
    return expected


def compare(calls, host_a, host_b, library, device, excused=lambda name, a, b: False, formulas=None, own_ulps=None):
    """The calls in `formulas` take their values from there, in float64, and only their dtypes from the library."""
    a, b = to_library(host_a, library, device), to_library(host_b, library, device)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        expected = supported(calls, a, b)
        assert expected
        names, results = list(expected), {}
        for start in range(0, len(names), 80):  # one kernel for many operators keeps compiling short
            chosen = {name: calls[name] for name in names[start : start + 80]}
            function = lambda a, b, chosen=chosen: {name: call(a, b) for name, call in chosen.items()}  # noqa: E731
            results |= kg.fuse(function, schedule="strided", rounding="eager")(a, b)
        failures = []
        for name, wanted in expected.items():
            assert (type(results[name]), results[name].dtype) == (type(wanted), wanted.dtype), name
            got, want = to_numpy(results[name]), to_numpy(wanted)
            if formulas and name in formulas:
                want = formulas[name](host_a.astype(np.float64), host_b.astype(np.float64))
            # The libraries round too, and some of their formulas cancel to 0 where ours do not.
            ulps, atol = {2: (2, 1e-6), 4: (8, 1e-6), 8: (8, 1e-15)}.get(got.itemsize, (0, 0))
            ulps = (own_ulps or {}).get(name, ulps)
            exact_zeros = name.split()[-1].startswith(EXACT_ZEROS) and "div" not in name
            off = mismatches(got, want, ulps=ulps, atol=0 if exact_zeros else atol, zero_signs=exact_zeros)
            off = [i for i in off if not excused(name, host_a[i], host_b[i])]
            failures += [f"{name}({host_a[i]}, {host_b[i]}) = {got[i]}, not {want[i]}" for i in off[:2]]
    assert not failures, "\n".join(failures)


def without_traps(a, b):
    """Integer division by zero is unspecified, and the most negative value over −1 stops a CPU."""
    keep = (b != 0) & ~((a == np.iinfo(a.dtype).min) & (b == -1)) if a.dtype.kind in "iu" else np.ones(a.shape, bool)
    return a[keep], b[keep]


# What torch gives for these on a CPU depends on the processor. With AVX-512, gelu(inf) is NaN and the largest finite
# value overflows; the vector loops of the others give NaN once the quotient overflows.
FORMULAS = {
    "gelu": lambda a, b: a * special.ndtr(a),
    "fmod": np.fmod,
    "remainder": np.remainder,
    "operator mod": np.remainder,
    "scalar remainder": lambda a, b: np.remainder(a, 3),
}
# torch's GPU kernels hold 1/6 in float32, which is 2⁻²⁵ too large: up to 2²⁸ units in float64's last place.
SIXTH_IN_FLOAT32 = dict.fromkeys(("hardsigmoid", "hardswish"), 2**28 + 8)
ROUGH = {"i1": 24, "digamma": 512}  # in torch. test_accuracy.py holds ours to SciPy's


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int16", "int32", "int64", *FLOATS])
def test_torch(device, dtype):
    formulas = FORMULAS if device == "cpu" and dtype in FLOATS else None
    own_ulps = (SIXTH_IN_FLOAT32 if (device, dtype) == ("cuda", "float64") else {}) | (
        {} if "16" in dtype[4:] else ROUGH
    )
    compare(CALLS, *without_traps(*all_pairs(dtype)), "torch", device, torch_differs_from_itself, formulas, own_ulps)


def torch_differs_from_itself(name, a, b):
    """Where torch's own CPU and GPU kernels, or its scalar and vector loops, do not agree."""
    x, y = abs(float(a)), abs(float(b))
    if name in ("add alpha", "addcmul", "addcdiv"):  # the order of operations decides what overflows
        return a.dtype.name in FLOATS and (x > 1e4 or y > 1e4)
    if name == "power 1.7" and x > 1e4:  # a large base magnifies the rounding of the exponent
        return True
    if name == "sinc":  # π times the largest value overflows
        return 1e38 < x < np.inf
    if name == "ndtr":  # 1 + erf cancels in 16 bits
        return a.itemsize == 2 and a < 0
    return name.startswith("power") and a.dtype == np.float16 and x in (0, np.inf)


def array_calls(xp):
    ufuncs = {name: getattr(xp, name) for name in NUMPY_FUNCTIONS if hasattr(getattr(xp, name, None), "nin")}
    return {
        **{name: f if f.nin == 2 else lambda a, b, f=f: f(a) for name, f in ufuncs.items()},
        **{name: call for name, call in CALLS.items() if name.startswith(("operator", "scalar", "power"))},
        **({"scipy ndtr": lambda a, b: special.ndtr(a.astype("float64"))} if xp is np else {}),
        "where": lambda a, b: xp.where(a > b, a, 3),
        "clip": lambda a, b: xp.clip(a, 1, 6),
        "clip method": lambda a, b: a.clip(b, None),
        "round": lambda a, b: xp.round(a),
        "round method": lambda a, b: a.clip(0, 50).round(1),
        "nan_to_num": lambda a, b: np.nan_to_num(a, posinf=9),
        "real": lambda a, b: xp.real(a) + xp.imag(a),
        "like": lambda a, b: np.zeros_like(a) + np.ones_like(b) + np.full_like(a, 2),
        "astype": lambda a, b: a.astype("float32"),
        "past the range": lambda a, b: a < 2**40,
        "absolute power": lambda a, b: a ** (abs(b) % 64),
    }


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *FLOATS])
def test_numpy(dtype):
    compare(array_calls(np), *without_traps(*all_pairs(dtype)), "numpy", None, unspecified)


def unspecified(name, a, b):
    return isinstance(a, np.integer | np.bool_) and any(word in name for word in DIVISIONS) and 0 in (a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_cupy(dtype):
    import cupy

    compare(array_calls(cupy), *without_traps(*all_pairs(dtype)), "cupy", None, cupy_cuts_corners)


def cupy_cuts_corners(name, a, b):
    if isinstance(a, np.integer):
        return unspecified(name, a, b)
    flushed = any(0 < abs(x) < 1e-30 or 1e30 < abs(x) < np.inf for x in (a, b))  # operands or results near subnormal
    return flushed or (name.startswith(("clip", "power")) and not (np.isfinite([a, b]).all() and a))


@pytest.mark.parametrize(
    ("library", "place"), [("numpy", None), ("torch", "cpu"), pytest.param("torch", "cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("source", ["bool", "uint8", "int64", *FLOAT8, *FLOATS])
def test_casts(library, place, source):
    def cast(name):
        return lambda a, b: a.astype(dtype_of(name)) if library == "numpy" else a.to(getattr(torch, name))

    def out_of_range(name, a, b):
        return name in INTEGERS and source not in INTEGERS and not np.iinfo(name).min <= float(a) < np.iinfo(name).max

    values = special_values(source)
    if source in ("float32", "float64"):  # ties, values next to them, and the edge of each float8
        edges = [1 + 2.0**-k + e for k in (3, 4, 8, 11) for e in (0, 2.0**-40)] + [464, 465, 61439, 61440, 65520]
        values = np.concatenate([values, np.array(edges, source)])
    calls = {f"to {name}": cast(name) for name in ("bool", *INTEGERS, *FLOAT8, *FLOATS)}
    compare(calls, values, values, library, place, lambda name, a, b: out_of_range(name[3:], a, b))


@pytest.mark.parametrize(
    "pair", [("uint8", "int8"), ("int64", "uint64"), ("int32", "float16"), ("bfloat16", "float16"), ("bool", "float32")]
)
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_promotion_is_the_librarys_own(library, pair):
    calls = {name: getattr(operator, name) for name in ("add", "mul", "truediv", "lt", "eq")}
    compare(calls | {"scalar": lambda a, b: a * 2.5}, *all_pairs(*pair), library, "cpu")


@pytest.mark.parametrize("dtype", FLOATS)
def test_torch_takes_every_call_on_floats_but_the_bitwise_ones(dtype):
    """`supported` drops a call that raises, so a misspelt one would never be compared."""
    a = to_library(np.ones(2, dtype_of(dtype)), "torch", "cpu")
    bitwise = {name for name in CALLS if name.startswith("bitwise")}
    bitwise |= {f"operator {name}" for name in ("and_", "or_", "xor", "lshift", "rshift", "invert")}
    wide_only = {"log_ndtr", "erfcx", "ndtri"} if a.itemsize == 2 else set()
    assert CALLS.keys() - supported(CALLS, a, a).keys() == bitwise | {"gcd", "lcm"} | wide_only


def test_the_tolerance_for_a_sixth_in_float32_is_enough_and_no_more():
    x = np.linspace(-2.9, 3, 1000)
    for error, off in ((float(np.float32(1 / 6)) * 6, 0), (1 + 1e-7, len(x))):
        for name, exact in (("hardsigmoid", (x + 3) / 6), ("hardswish", x * (x + 3) / 6)):
            assert len(mismatches(exact, exact * error, ulps=SIXTH_IN_FLOAT32[name])) == off


def test_integer_division_by_zero_does_not_crash(device):
    a = torch.tensor([1, -(2**31), 7], dtype=torch.int32, device=device)
    b = torch.tensor([0, -1, 2], dtype=torch.int32, device=device)
    quotient, remainder = kg.fuse(lambda a, b: (a // b, a % b))(a, b)
    assert (quotient[2], remainder[2]) == (3, 1)


def test_these_tests_reach_every_row_of_the_table():
    reached = set()
    for library, calls in (("torch", CALLS), ("numpy", array_calls(np))):
        for dtype in ("int32", "float32", "float16"):
            a = to_library(np.ones(2, dtype), library, "cpu")
            with np.errstate(all="ignore"):
                for name in supported(calls, a, a):
                    recording = kg.fuse(calls[name])._bind((a, a), None, 0)[0].recording
                    reached |= {node.op for node in recording.graph.nodes}
    assert OPERATORS.keys() - reached == {"softmax_exp", "checked_index"}  # test_reductions.py has those
