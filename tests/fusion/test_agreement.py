"""A total agrees with its terms, whichever kernels compute the two."""

import math

import pytest
import torch
import torch.nn.functional as F

import kgauge as kg

VALUES = {
    "approximated": (F.gelu, torch.float16),
    "unrounded": (lambda x: x * x * 1.3 + x, torch.bfloat16),
    "approximated in float32": (lambda x: (F.gelu(x.float()) * 3).to(x.dtype), torch.float16),
    "summed": (lambda x: x / (x * x).sum(-1, keepdim=True), torch.float32),
}
MAXIMA = {"rows": -1, "columns": 0, "all": (0, 1)}


pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def samples(device, value, axes):
    """Each whole array has one maximum, so it takes many to meet a value that an approximation moves."""
    for seed in range(10 if axes == "all" else 1):
        x = torch.rand(600, 512, generator=torch.Generator().manual_seed(seed)) * (0.2 + seed / 5)
        yield (x * torch.linspace(1, 3, 600)[:, None] * torch.linspace(1, 2, 512)).to(device, VALUES[value][1])


@pytest.mark.parametrize("axes", MAXIMA)
@pytest.mark.parametrize("value", VALUES)
def test_a_maximum_is_found_among_its_terms(device, value, axes):
    @kg.fuse
    def compared_inside(x, others):
        y = VALUES[value][0](x)
        return y == y.amax(MAXIMA[axes], keepdim=True), (others * y).sum(-1)

    @kg.fuse
    def returned(x):
        y = VALUES[value][0](x)
        return y, y.amax(MAXIMA[axes], keepdim=True)

    for x in samples(device, value, axes):
        assert compared_inside(x, x.float())[0].any(MAXIMA[axes]).all()
        y, largest = returned(x)
        assert torch.equal(y.amax(MAXIMA[axes], keepdim=True), largest)


@pytest.mark.parametrize("way", ["fuse", "backend"])
@pytest.mark.parametrize("axes", MAXIMA)
@pytest.mark.parametrize("value", VALUES)
def test_the_gradient_of_a_maximum_reaches_a_term(device, value, axes, way):
    def function(x, zeros):
        return (VALUES[value][0](x) + zeros).amax(MAXIMA[axes])

    function = kg.fuse(function) if way == "fuse" else torch.compile(function, backend=kg.torch_backend)
    for x in samples(device, value, axes):
        zeros = torch.zeros_like(x, requires_grad=True)
        function(x, zeros).sum().backward()
        assert (zeros.grad.float().sum(MAXIMA[axes]) - 1).abs().max() < 0.02


def test_the_gradient_of_a_median_that_torch_takes_of_fused_terms(device):
    def function(x):
        return (x * x * 1.3 + x).median()

    function = torch.compile(function, backend=kg.torch_backend)
    for x in next(samples(device, "unrounded", "rows"))[::20, :5]:
        x = x.clone().requires_grad_()
        function(x).backward()
        assert x.grad.sum() >= 1


def test_a_value_that_is_stored_for_a_comparison_is_rounded_as_in_eager(device):
    def function(x, other):
        return (x * x * 1.3 + x).T.reshape(other.shape) == other

    x = next(samples(device, "unrounded", "rows"))[:101, :97].contiguous()
    fused, other = kg.fuse(function), (x * x * 1.3 + x).T.reshape(101, 97)
    assert len(fused.plan(x, other).kernels) == 2 and fused(x, other).all()


@pytest.mark.parametrize("way", ["fuse", "backend"])
def test_the_gradient_of_a_softmax_meets_the_logits_that_were_summed(device, way):
    def function(x, zeros):
        nothing = (F.gelu(x).float() * zeros).sum(-1).square()  # so that the backward kernel reduces too
        return ((F.gelu(x) * 200 + zeros).float().logsumexp(-1) + nothing).sum()

    function = kg.fuse(function) if way == "fuse" else torch.compile(function, backend=kg.torch_backend)
    x = next(samples(device, "approximated", "rows")).abs() * 4
    zeros = torch.zeros_like(x, requires_grad=True)
    function(x, zeros).backward()
    assert (zeros.grad.float().sum(-1) - 1).abs().max() < 1e-3


def softmax_by_hand(x, axes):
    terms = (x - x.amax(axes, keepdim=True).detach()).exp()
    return terms / terms.sum(axes, keepdim=True)


BOUNDED = {
    "softmax by hand": softmax_by_hand,
    "less its logsumexp": lambda x, axes: (x - x.logsumexp(axes, keepdim=True)).exp(),
    "over the largest": lambda x, axes: x.abs() / x.abs().amax(axes, keepdim=True),
    "above the smallest": lambda x, axes: (x - x.amin(axes, keepdim=True)).sqrt().tanh(),
}


@pytest.mark.parametrize("axes", MAXIMA)
@pytest.mark.parametrize("use", BOUNDED)
def test_what_lies_between_0_and_1_in_eager_stays_there(device, use, axes):
    fused = kg.fuse(lambda x: BOUNDED[use](F.gelu(x) * 97.3 + x, MAXIMA[axes]))
    for x in samples(device, "approximated", axes):
        y = fused(x + 1)
        assert y.min() >= 0 and y.max() <= 1


def test_a_picked_element_is_the_one_that_was_reduced(device):
    @kg.fuse
    def function(x, places):
        logits = F.gelu(x) * 97.3 + x
        return logits.gather(-1, places) - logits.amax(-1, keepdim=True)

    x = next(samples(device, "approximated", "rows")) + 1
    assert not function(x, x.argmax(-1, keepdim=True)).any()


SHIFTS = {
    "less": lambda x, m: (x - m).exp(),
    "from": lambda x, m: (-(m - x)).exp(),
    "plus": lambda x, m: math.e ** (-m + x),
}


@pytest.mark.parametrize("way", ["fuse", "backend"])
@pytest.mark.parametrize("shift", SHIFTS)
def test_a_backward_pass_without_a_reduction_rounds_the_logits_as_the_forward_pass_did(device, shift, way):
    def function(x, zeros):
        logits = x * 17.3 + x + zeros
        return SHIFTS[shift](logits, logits.amax(-1, keepdim=True).detach()).sum(-1).log()

    function = kg.fuse(function) if way == "fuse" else torch.compile(function, backend=kg.torch_backend)
    x = next(samples(device, "unrounded", "rows")) * 4
    zeros = torch.zeros_like(x, requires_grad=True)
    function(x, zeros).sum().backward()
    assert (zeros.grad.float().sum(-1) - 1).abs().max() < 0.02


def test_a_maximum_that_is_only_computed_with_leaves_the_fast_operators():
    def quantised(x):
        y = F.silu(x)
        scale = y.abs().amax(-1, keepdim=True).float().clamp(min=1e-10) / 448
        return (y / scale).to(torch.float8_e4m3fn), scale

    plan = kg.fuse(quantised).plan(torch.empty(4, 256, dtype=torch.bfloat16), target="H100")
    assert "= v0 * kg::fast_sigmoid(" in plan.source
