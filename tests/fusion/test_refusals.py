import math
import time

import numpy as np
import pytest
import torch

import kgauge as kg

WEIGHT = torch.ones(3)


@pytest.mark.parametrize(
    ("function", "what"),
    [
        (lambda x: x - x.median(), "median"),
        (lambda x: x.grad, "a use of .grad"),
        (lambda x: x * getattr(x, "scale", 1), "the attribute scale"),
        (lambda x: x * x.data_ptr(), "a tensor's memory"),
        (lambda x: torch._neg_view(x), "neg_view"),
        (lambda x: x.view(torch.int8), "a dtype of another size"),
        (lambda x: x.unsqueeze_(0), "an argument's shape"),
        (lambda x: x.as_strided([1], [1], 1), "as_strided"),
        (lambda x: x.expand(2, 3).add_(1), "share memory"),
        (lambda x: x.index_put_((x.long(),), x), "by an index array"),
        (lambda x: torch.rand(3, generator=torch.Generator()) + x, "generator"),
        (lambda x: torch.cumsum(x, 0), "cumsum"),
        (lambda x: x.topk(2), "topk"),
        (lambda x: x[x > 0], "indexing by a mask"),
        (lambda x: x if x > 0 else -x, "a branch on an array's value"),
        (lambda x: math.sin(x), "an array's value"),
        (lambda x: torch.special.zeta(x, x), "zeta"),
        (lambda x: x @ x, "matmul"),
        (lambda x: x * 1j, "complex"),
        (lambda x: x & x, "raised"),
    ],
)
def test_a_refusal_names_the_operation_and_the_line(function, what):
    with pytest.raises(kg.FuseError, match=what) as caught:
        kg.fuse(function)(torch.ones(3))
    assert f"test_refusals.py:{function.__code__.co_firstlineno}" in str(caught.value)


@pytest.mark.parametrize(
    ("function", "what"),
    [
        (lambda x: np.add.accumulate(x), "add.accumulate"),
        (lambda x: np.sort(x), "sort"),
        (lambda x: x.cumsum(), "cumsum"),
    ],
)
def test_numpy_refusals(function, what):
    with pytest.raises(kg.FuseError, match=what):
        kg.fuse(function)(np.ones(3))


def test_an_array_from_outside_is_never_frozen_in():
    scale, table = torch.tensor(2.0), np.ones(2)
    for function in (
        lambda x: x * WEIGHT,
        lambda x: x * scale,
        lambda x: x * float(table[0]),
        lambda x: x * WEIGHT.sum(),
    ):
        with pytest.raises(kg.FuseError, match="Pass it as an argument"):
            kg.fuse(function)(torch.ones(3))


def test_too_many_operations_are_refused_quickly():
    def endless(x):
        while True:
            x = x + 1

    start = time.process_time()
    with pytest.raises(kg.FuseError, match="more than 10,000 operations"):
        kg.fuse(endless)(np.ones(3))
    assert time.process_time() - start < 30


def test_a_long_chain_still_runs():
    def chain(x):
        for _ in range(1500):
            x = x * 3 + 1
        return x

    x = np.arange(5, dtype=np.int32)
    np.testing.assert_array_equal(kg.fuse(chain)(x), chain(x))


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((np.ones(3), np.ones(4)), {}, r"shapes \(3,\) and \(4,\) do not broadcast"),
        ((np.ones(3), torch.ones(3)), {}, "different libraries: numpy and torch"),
        ((1.0, 2.0), {}, "needs a torch, CuPy or NumPy array"),
        ((np.ones(3), [1, 2, 3]), {}, "Argument 1 is a list"),
        ((np.ma.ones(3), np.ones(3)), {}, "MaskedArray"),
        ((torch.ones(3), torch.ones(3, device="meta")), {}, "on meta"),
        ((np.ones(3), np.ones(3)), {"out": np.ones(4)}, r"float64\[4\], but the result is float64\[3\]"),
        ((np.ones(3), np.ones(3)), {"out": np.ones(3, "f")}, "float32"),
        ((np.ones(3), np.ones(3)), {"out": np.broadcast_to(1.0, 3)}, "read-only"),
        ((torch.ones(3), torch.ones(3)), {"out": torch.ones(1).expand(3)}, "share memory"),
        ((np.ones(3), np.ones(3)), {"out": (np.ones(3), np.ones(3))}, "has 2 arrays"),
    ],
)
def test_bad_arguments(args, options, message):
    add = kg.fuse(lambda a, b: a + b)
    add(torch.ones(3), torch.ones(3))  # a warm function refuses as a new one does
    with pytest.raises(kg.InputError, match=message):
        add(*args, **options)


@pytest.mark.parametrize("options", [{"schedule": "fast"}, {"rounding": "never"}])
def test_unknown_options_list_the_valid_ones(options):
    with pytest.raises(kg.InputError, match="Use one of"):
        kg.fuse(abs, **options)


@pytest.mark.gpu
def test_mixed_devices():
    with pytest.raises(kg.InputError, match="different devices"):
        kg.fuse(lambda a, b: a + b)(torch.ones(3), torch.ones(3, device="cuda"))


def test_the_functions_own_handler_cannot_hide_a_refusal():
    def function(x):
        try:
            return x - x.median()
        except Exception:
            return x

    with pytest.raises(kg.FuseError, match="median"):
        kg.fuse(function)(torch.ones(3))
