import pytest
import torch
import torch.nn.functional as F

import kgauge as kg

from processes import run_python

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def swiglu(a, b, scale=1.0):
    return F.silu(a) * b * scale


def results_and_gradients(function, *args):
    result = function(*args)
    return result, torch.autograd.grad(result.square().sum(), args)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_fused_function_is_a_custom_operator_with_gradients(device, dynamic):
    def model(activation):
        return lambda x, w, bias: activation(x @ w, bias, scale=0.5).cumsum(0)

    graphs = []

    def keep(graph, inputs):
        graphs.append(graph.code)
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    from torch._dynamo.backends.common import aot_autograd

    compiled = torch.compile(
        model(kg.fuse(swiglu)), fullgraph=True, dynamic=dynamic, backend=aot_autograd(fw_compiler=keep)
    )
    for rows in (5, 9):
        args = [torch.randn(shape, device=device, requires_grad=True) for shape in ((rows, 4), (4, 8), (8,))]
        torch.testing.assert_close(
            results_and_gradients(compiled, *args), results_and_gradients(model(swiglu), *args), rtol=1e-4, atol=1e-4
        )
    assert "kgauge.fused." in graphs[0]
    assert "kgauge.fused_backward." in graphs[1]


def test_several_results_and_out_under_compile(device):
    fused = kg.fuse(lambda a, b: (a + b.T, a > 0))
    add = kg.fuse(lambda a, b: a + b)

    def step(a, b):
        total, positive = fused(a, b)
        add(a, total, out=a)
        return positive

    a, b = torch.randn(4, 4, device=device), torch.randn(4, 4, device=device)
    before = a.clone()
    assert torch.equal(torch.compile(step, fullgraph=True, backend="aot_eager")(a, b), before > 0)
    torch.testing.assert_close(a, 2 * before + b.T)


@pytest.mark.gpu
def test_inductor_calls_a_fused_function_under_autocast():
    def function(x):
        return x.exp() + 1

    fused, x = kg.fuse(function), torch.randn(8, 16, device="cuda", dtype=torch.bfloat16).T
    with torch.autocast("cuda", torch.bfloat16):
        torch.testing.assert_close(torch.compile(lambda x: fused(x), fullgraph=True)(x), function(x))


def test_a_first_call_inside_compile_in_a_new_process():
    code = """
import kgauge as kg
fused = kg.fuse(lambda x: x * 2 + 1)
import torch
print(torch.compile(lambda x: fused(x).sum(), fullgraph=True, backend="aot_eager")(torch.ones(3)).item())
"""
    done = run_python("-c", code)
    assert done.stdout == "9.0\n", done.stderr
