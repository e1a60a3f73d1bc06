"""Chains of operators are found by their data, and only those that build and pass the check are offered."""

import pytest
import torch

import kgauge as kg
from kgauge.timeline.analysis.attribution import Attribution
from kgauge.timeline.analysis.chains import candidates
from kgauge.timeline.collectors import fusion_trials

from processes import ROOT, run_kgauge


def chains_of(program, *args):
    with kg.trace(ops=True) as t:
        program(*args)
    found = candidates(Attribution(t._result()), lambda alone: alone.steps[0].name not in ("aten::mm", "aten::ones"))
    return {tuple(op.removeprefix("aten::") for op in candidate.ops): candidate.repeats for candidate in found}


def test_a_chain_passes_an_unrelated_matmul_but_not_one_that_reads_it():
    def program(x):
        gate = x.sin()
        product = gate * (x @ x)
        ((product @ x) + product).cos()

    found = chains_of(program, torch.ones(4, 4))
    assert set(found) == {("sin", "mul"), ("add", "cos")}
    assert [(len(r.chain.inputs), len(r.chain.outputs)) for r in found["sin", "mul"]] == [(2, 1)]


def test_a_write_to_an_input_ends_the_chain_and_a_result_that_is_used_later_is_kept():
    def program(x, y):
        early = x.sin().neg()
        x.zero_()
        early.exp()
        wide = y.double()
        wide.abs(), wide @ wide

    found = chains_of(program, torch.ones(4), torch.ones(4, 4))
    assert {ops: len(repeats[0].chain.outputs) for ops, repeats in found.items()} == {
        ("sin", "neg"): 1,
        ("_to_copy", "abs"): 2,
    }


def test_a_rebuilt_chain_computes_what_the_program_did():
    def program(x, scale):
        halves = torch.cat([-x[:, 2:], x[:, :2]], dim=1)
        return torch.div(halves.t().to(torch.float64) * 2.5, scale, rounding_mode="floor").add(1, alpha=3)

    args = torch.randn(3, 4), torch.rand(4, 1) + 1
    (((repeats,)),) = chains_of(program, *args).values()
    assert torch.equal(fusion_trials._function(repeats.chain, "cpu")(*args)[0], program(*args))


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.activation, self.up = torch.nn.Linear(8, 8), torch.nn.SiLU(), torch.nn.Linear(8, 8)

    def forward(self, x):
        return self.activation(self.gate(x)) * self.up(x)


@pytest.fixture
def training(device):
    with torch.device(device):
        model, x = Gated(), torch.randn(4, 8)
    with kg.trace(ops=True) as t:
        for _ in range(3):
            model(x).backward(x)
    return t


def test_a_fusion_covers_its_backward_pass_and_leaves_the_programs_state_alone(training, tmp_path):
    training.save(tmp_path / "run.pftrace")
    state = torch.get_rng_state()
    with torch.no_grad():
        (fusion,) = kg.load_trace(tmp_path / "run.pftrace").fusions()
    line = Gated.forward.__code__.co_firstlineno + 1
    assert (fusion.file, fusion.line, fusion.ops, fusion.count) == (__file__, line, ("aten::silu", "aten::mul"), 3)
    ops = training.by("op")
    assert fusion.total_us == pytest.approx(sum(ops[f"aten::{op}"].total_us for op in ("silu", "mul", "silu_backward")))
    assert fusion.fused_us > 0 and torch.equal(state, torch.get_rng_state())


def test_a_fusion_that_gives_another_result_is_not_offered(training, monkeypatch):
    fuse = kg.fuse
    monkeypatch.setattr(kg, "fuse", lambda function: fuse(lambda *args: [2 * x for x in function(*args)]))
    found = training.fusions()
    assert found == [] and "another result" in found.notes[0]


def test_rounding_once_in_bfloat16_is_not_another_result(device):
    x, cos, sin = torch.randn(3, 64, 512, device=device).bfloat16()
    with kg.trace(ops=True) as t:
        x * cos + torch.cat([-x[:, 256:], x[:, :256]], 1) * sin
    assert [len(fusion.ops) for fusion in t.fusions()] == [5]


def test_the_examples_edits_run_under_the_trace(tmp_path):
    done = run_kgauge("trace", "--ops", ROOT / "examples/train_qwen.py", "norm", "loss", "rope", "swiglu", cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    t = kg.load_trace(tmp_path / "train_qwen.pftrace")
    runs = {line.text: line.count for line in t.by("line").values()}
    assert [text for text in runs if "torch.rsqrt(variance + self" in text or "self.act_fn(" in text] == []
    assert any("swiglu(" in text and count >= 10 for text, count in runs.items())
