"""Which attention masks the backend drops."""

import contextlib
import logging

import pytest
import torch
import torch.nn.functional as F

import kgauge as kg
from kgauge.fusion.backend import masks


@pytest.fixture(autouse=True)
def logged(caplog, fresh_dynamo):
    caplog.set_level(logging.INFO, "kgauge")


def dropped(caplog):
    return [x.args[0] for x in caplog.records if x.msg.startswith("Dropped an attention mask")]


def causal(x):
    at = torch.arange(8, device=x.device)
    return at[:, None] >= at


def written(x, alias=lambda mask: mask):
    mask = causal(x)
    alias(mask)[5, 2] = False
    return mask


MASKS = {
    "causal": (causal, "is causal"),
    "causal, from floats": (lambda x: torch.ones(8, 8, device=x.device).tril().bool().expand(2, 1, 8, 8), "is causal"),
    "all": (lambda x: (torch.arange(8, device=x.device) >= 0)[:, None].expand(8, 8), "hides nothing"),
    "a window": (lambda x: causal(x).triu(-3), None),
    "backwards": (lambda x: causal(x).T, None),
    "causal for one sequence": (lambda x: torch.stack([causal(x), causal(x).T])[:, None], None),
    "one row": (lambda x: causal(x)[3:4], None),
    "added": (lambda x: causal(x).to(x.dtype), None),
    "from data": (lambda x: causal(x) & (x[0, 0, :, :1] < 99), None),
    "random": (lambda x: torch.rand(8, 8, device=x.device) < 2, None),
    "from vmap": (lambda x: torch.vmap(lambda row: row.flip(0))(causal(x)), None),
    "written": (written, None),
    "written through a view": (lambda x: written(x, lambda mask: mask.view(8, 8)), None),
    "written through its data": (lambda x: written(x, lambda mask: mask.data), None),
}


@pytest.mark.parametrize("case", MASKS)
def test_only_a_mask_that_is_known_and_plain_is_dropped(device, case, caplog):
    def attend(x):
        return F.scaled_dot_product_attention(x, x * 2, x + 1, MASKS[case][0](x), scale=0.1)

    x = torch.randn(2, 8, 3, 16, device=device, requires_grad=True).transpose(1, 2)
    functions = torch.compile(attend, backend=kg.torch_backend, fullgraph=True), attend
    torch.testing.assert_close(*((y := f(x), torch.autograd.grad(y.sum(), x)) for f in functions), rtol=1e-4, atol=1e-4)
    assert dropped(caplog) == [MASKS[case][1]] * bool(MASKS[case][1])


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_written_mask_and_changing_lengths_give_eagers_results(mode):
    def attend(x):
        mask = torch.ones(len(x), len(x), dtype=torch.bool).tril()
        first = F.scaled_dot_product_attention(x, x, x, mask)
        other = torch.ones(len(x), len(x), dtype=torch.bool)
        other[:, 0] = False
        return first, F.scaled_dot_product_attention(x, x, x, attn_mask=other)

    run = torch.compile(attend, backend=kg.torch_backend, fullgraph=True)
    with mode():
        for x in (torch.randn(n, 4) for n in (3, 5, 9)):
            torch.testing.assert_close(run(x), attend(x))


def test_the_result_keeps_the_layout_that_was_traced():
    x, strides = torch.randn(2, 3, 8, 4), (96, 1, 12, 3)
    found = masks._attention(strides, query=x, key=x, value=x)
    assert found.stride() == strides and torch.equal(found, F.scaled_dot_product_attention(x, x, x))


def test_a_model_of_transformers_gets_the_causal_kernel(device, caplog):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=96, use_cache=False)
    model, tokens = transformers.GPT2Model(config).to(device).eval(), torch.randint(96, (2, 12), device=device)
    with torch.no_grad():
        found = torch.compile(model, backend=kg.torch_backend)(tokens)[0]
        torch.testing.assert_close(found, model(tokens)[0], rtol=1e-4, atol=1e-4)
    assert dropped(caplog) == ["is causal"] * 2
