import pytest
import torch

import kgauge as kg
from kgauge.fusion.launch import variants
from kgauge.fusion.schedule.base import Knobs


@pytest.fixture(autouse=True)
def small_space(monkeypatch):
    monkeypatch.setattr(variants, "_SPACE", {"vector": [Knobs(128, 2)], "tma": [Knobs(128)], "transpose": [Knobs()]})


def test_tuning_writes_in_place_once_and_is_stored(device, monkeypatch):
    def decay(x, rate):
        return x * rate + 17

    x, fused = torch.ones(4096, device=device), kg.fuse(decay, tune=True)
    fused(x, 2.0, out=x)
    assert x.unique().tolist() == [19]
    first = fused.plan(x, 2.0)
    assert first.reason == "Tuning found it the fastest of 3 variants."

    monkeypatch.setattr("kgauge.measure.sampler.sampler.Sampler.draw", None)  # a second search would fail
    assert kg.fuse(decay, tune=True).plan(x, 3.0).source == first.source


def test_a_tuned_function_has_gradients(device):
    x = torch.linspace(0, 1, 512, device=device, requires_grad=True)
    kg.fuse(lambda x: x * x * 5, tune=True)(x).sum().backward()
    torch.testing.assert_close(x.grad, 10 * x.detach())


@pytest.mark.gpu
def test_a_first_call_in_a_capture_takes_the_default_and_tunes_later():
    fused, x, graph = kg.fuse(lambda x: x - 23, tune=True), torch.zeros(4096, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fused(x)
    graph.replay()
    assert y.unique().tolist() == [-23]
    assert not fused._runners
    assert torch.equal(fused(x), y)
    assert fused._runners
