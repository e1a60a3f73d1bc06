"""Which buffers the backend overwrites, and which matmuls it pads."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import kgauge as kg
from kgauge.fusion.backend import rewrites

aten = torch.ops.aten


pytestmark = pytest.mark.usefixtures("fresh_dynamo")


class Matmuls(TorchDispatchMode):
    """Each one's two matrices and its result. Holding them keeps the allocator from giving an address twice."""

    def __init__(self):
        super().__init__()
        self.seen = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op in (aten.mm.default, aten.mm.out, aten.addmm.default):
            self.seen.append((*args[-2:], result))
        return result


def watched(function, *args, **options):
    run = torch.compile(function, backend=kg.torch_backend, fullgraph=True, **options)
    run(*args)
    with Matmuls() as matmuls:
        return run(*args), matmuls.seen


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "after",
    [torch.relu, lambda y: F.layer_norm(y.view(4, 8, 32), [32]), lambda y: y - y.mean(0), lambda y: y.softmax(-1)],
    ids=["relu", "layer norm", "over rows", "softmax"],
)
def test_a_result_takes_over_a_buffer_that_is_read_for_the_last_time(device, after, dynamic):
    x = torch.randn(32, 32, device=device)
    found, [(*_, product)] = watched(lambda x: after(x @ x), x, dynamic=dynamic)
    torch.testing.assert_close(found, after(x @ x), rtol=1e-4, atol=1e-4)
    assert found.data_ptr() == product.data_ptr() and found._base is None


KEPT = {
    "returned": lambda y, x: (y.relu(), y),
    "a view is returned": lambda y, x: (y.relu(), y[1:]),
    "read later": lambda y, x: (torch.cumsum(y.relu(), 0).cumsum(1) @ y,),
    "aliased by a call of torch's": lambda y, x: (y.as_strided((32,), (33,)), y * torch.cumsum(x, 0)),
    "transposed": lambda y, x: (y + y.T,),
    "shifted": lambda y, x: (y.roll(1, 0),),
    "one row is broadcast": lambda y, x: (y - y[0],),
    "gathered": lambda y, x: (y[x.argmax(0)],),
    "another dtype": lambda y, x: (y.int(),),
    "copied into an input": lambda y, x: (x.copy_(y).sum(0).cumsum(0), y * 2),
}


@pytest.mark.parametrize("case", KEPT)
def test_a_buffer_that_is_still_needed_stays_as_it_is(device, case):
    def function(x):
        return KEPT[case](x @ x, x)

    x = torch.randint(-3, 4, (32, 32), device=device).float()
    run = torch.compile(function, backend=kg.torch_backend, fullgraph=True)
    run(x.clone())
    ours, eager = x.clone(), x.clone()
    with Matmuls() as matmuls:
        found = run(ours)
    torch.testing.assert_close((found, ours), (function(eager), eager))
    assert torch.equal(matmuls.seen[0][2], x @ x)


def test_what_a_custom_operator_gives_is_never_overwritten():
    table = torch.ones(8)

    @torch.library.custom_op("kgauge_tests::table", mutates_args=())
    def look_up(x: torch.Tensor) -> torch.Tensor:
        return table

    look_up.register_fake(torch.empty_like)
    run = torch.compile(lambda x: look_up(x) * 2, backend=kg.torch_backend, fullgraph=True)
    assert [run(torch.zeros(8)).tolist() for _ in range(2)] == [[2] * 8] * 2


def whole_numbers(*shape, device):
    """Their products are exact in bfloat16, in any order."""
    return torch.randint(-1, 2, shape, device=device).bfloat16()


def is_aligned(matrix):
    return max(matrix.stride()) % 8 == 0


@pytest.mark.parametrize("extents", [(9, 16, 16), (16, 9, 16), (16, 16, 9), (9, 10, 11)])
def test_a_matmul_gets_aligned_rows_in_every_layout(device, extents, monkeypatch):
    monkeypatch.setattr(rewrites, "_SMALLEST", 8)
    m, k, n = extents
    lefts = whole_numbers(m, k, device=device), whole_numbers(k, m, device=device).T
    rights = whole_numbers(k, n, device=device), whole_numbers(n, k, device=device).T

    def function(lefts, rights, bias):
        return [torch.addmm(bias, a, b, alpha=2) for a, b in itertools.product(lefts, rights)]

    args = lefts, rights, whole_numbers(n, device=device)
    found, matmuls = watched(function, *args)
    torch.testing.assert_close(found, function(*args), rtol=0, atol=0, check_stride=True)
    assert len(matmuls) == 4 and all(is_aligned(x) for matrices in matmuls for x in matrices)


def test_an_odd_vocabulary_is_padded_and_its_gradient_only_once(device):
    x, weight = (whole_numbers(rows, 512, device=device).requires_grad_() for rows in (512, 515))
    slope = whole_numbers(512, 515, device=device)

    def step(function):
        y = function(x, weight)
        return y, torch.autograd.grad(y, (x, weight), slope)

    run = torch.compile(F.linear, backend=kg.torch_backend, fullgraph=True)
    step(run)
    with Matmuls() as matmuls:
        found = step(run)
    torch.testing.assert_close(found, step(F.linear), rtol=0, atol=0, check_stride=True)
    assert len(matmuls.seen) == 3 and all(is_aligned(x) for matrices in matmuls.seen for x in matrices)
    assert matmuls.seen[1][0].data_ptr() == matmuls.seen[2][0].data_ptr() != slope.data_ptr()


@pytest.mark.parametrize("words", [41, 42, 44, 47])
def test_odd_logits_that_are_returned_are_written_in_place_by_aligned_matmuls(device, words, monkeypatch, launches):
    monkeypatch.setattr(rewrites, "_SMALLEST", 8)
    args = whole_numbers(3, 23, 16, device=device), whole_numbers(words, 16, device=device)
    found, matmuls = watched(F.linear, *args)
    torch.testing.assert_close(found, F.linear(*args), rtol=0, atol=0, check_stride=True)
    assert all(is_aligned(x) and x.data_ptr() % 16 == 0 for matrices in matmuls for x in matrices)
    assert len(matmuls) == 2 + 8 // math.gcd(words, 8) and launches == []


@pytest.mark.parametrize(("rows", "dtype"), [(8, torch.bfloat16), (512, torch.float32)])
def test_a_matmul_that_padding_would_not_repay_is_left_alone(rows, dtype):
    _, [(_, weight, _)] = watched(torch.mm, torch.ones(rows, 512, dtype=dtype), torch.ones(512, 515, dtype=dtype))
    assert weight.shape == (512, 515)
