"""Whatever a function reads from outside is followed."""

import collections
import contextvars
import functools
import os
import types

import numpy as np
import pytest
import torch

import kgauge as kg


def helper(x, settings):
    return x * settings.scale


class Base:
    scale = 1.0

    def apply(self, x):
        return x * self.scale


class Derived(Base):
    def apply(self, x):
        return super().apply(x) + 0


def missing_key():
    settings = {}
    return lambda x: x * settings.get("scale", 1.0), lambda: settings.update(scale=3.0)


def computed_key():
    settings, key = {"a": 1.0, "b": 1.0}, "b"
    return lambda x: x * settings["a"] * settings[key], lambda: settings.update(b=3.0)


def membership():
    flags = set()
    return lambda x: x * (3 if "triple" in flags else 1), lambda: flags.add("triple")


def missing_attribute():
    settings = types.SimpleNamespace()
    return lambda x: x * getattr(settings, "scale", 1.0), lambda: setattr(settings, "scale", 3.0)


def handed_on():
    settings = types.SimpleNamespace(scale=1.0)
    return lambda x: helper(x, settings), lambda: setattr(settings, "scale", 3.0)


def inherited():
    owner = Derived()
    return owner.apply, lambda: setattr(owner, "scale", 3.0)


def queue():
    scales = collections.deque([1.0])
    return lambda x: x * scales[-1], lambda: scales.append(3.0)


def context_variable():
    scale = contextvars.ContextVar("scale", default=1.0)
    return lambda x: x * scale.get(), lambda: scale.set(3.0)


def nested_and_partial():
    scales = [1.0]
    inner = kg.fuse(functools.partial(lambda table, x: x * table[0], scales))
    return lambda x: inner(x) + 0, lambda: scales.__setitem__(0, 3.0)


@pytest.mark.parametrize(
    "case",
    [
        missing_key,
        computed_key,
        membership,
        missing_attribute,
        handed_on,
        inherited,
        queue,
        context_variable,
        nested_and_partial,
    ],
)
def test_a_change_is_followed(case):
    function, change = case()
    fused, x = kg.fuse(function), np.ones(2, np.float32)
    assert fused(x)[0] == 1
    change()
    assert fused(x)[0] == 3


def test_the_environment_is_followed(monkeypatch):
    fused, x = kg.fuse(lambda x: x * float(os.environ.get("SOME_SCALE", "1"))), np.ones(1, np.float32)
    assert fused(x) == 1
    monkeypatch.setenv("SOME_SCALE", "3")
    assert fused(x) == 3


def test_a_change_that_the_function_cannot_see_costs_no_trace():
    state = {"scale": 2.0, "step": 0}
    fused, x = kg.fuse(lambda x: x * state["scale"]), np.ones(2, np.float32)
    fused(x)
    (runner,) = fused._runners.values()
    state["step"] += 1
    fused(x)
    assert list(fused._runners.values()) == [runner]


@pytest.mark.parametrize(
    ("function", "mode"),
    [
        (lambda x: x * (1 if torch.is_grad_enabled() else 3), torch.no_grad),
        (lambda x: x * (3 if torch.is_inference_mode_enabled() else 1), torch.inference_mode),
        (lambda x: x * (3 if torch.is_anomaly_enabled() else 1), lambda: torch.autograd.set_detect_anomaly(True)),
        (lambda x: x * (1 if torch.backends.cudnn.enabled else 3), lambda: torch.backends.cudnn.flags(enabled=False)),
    ],
)
def test_a_global_mode_is_followed(function, mode):
    fused, x = kg.fuse(function), torch.ones(1)
    assert [fused(x).item(), fused(x).item()] == [1, 1]
    with mode():
        assert fused(x).item() == 3
    assert fused(x).item() == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model[0], "negative_slope", 0.25),
        lambda model: model.append(torch.nn.Tanh()),
        lambda model: model.__setitem__(0, torch.nn.ReLU()),
        lambda model: model.train(),
        lambda model: model[1].weight.data.fill_(3),
        lambda model: model[1].register_forward_hook(lambda module, args, y: y + 1),
    ],
)
def test_a_module_is_followed_with_all_that_is_in_it(change):
    model = torch.nn.Sequential(torch.nn.LeakyReLU(0.5), torch.nn.PReLU(), torch.nn.Dropout(1.0)).eval()
    fused, x = kg.fuse(model), torch.tensor([-1.0, 2.0])
    before = fused(x)
    change(model)
    torch.testing.assert_close(fused(x), model(x))
    assert not torch.equal(before, model(x))


def test_only_the_parts_of_a_module_that_are_named_are_inputs():
    model = torch.nn.Linear(2, 2)
    fused = kg.fuse(lambda x: x + model.bias)
    torch.testing.assert_close(fused(torch.zeros(2)), model.bias)
    assert [name for _, name in fused._module_tensors] == ["bias"]


def test_a_module_that_rebinds_its_tensor_is_refused():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1))

        def forward(self, x):
            self.total = self.total + x
            return x

    counter = Counter()
    with pytest.raises(kg.FuseError, match="gives the module another total"):
        kg.fuse(counter)(torch.ones(1))
    assert counter.total.tolist() == [0]


def test_an_item_far_into_a_long_list_is_followed():
    layers, at = [{"scale": 1.0} for _ in range(1000)], 700
    fused = kg.fuse(lambda x: x * layers[at]["scale"])
    assert fused(torch.ones(1)) == 1
    layers[at]["scale"] = 5.0
    assert fused(torch.ones(1)) == 5
