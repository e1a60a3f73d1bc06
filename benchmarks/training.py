"""Training with fused functions, beside eager and torch.compile: SwiGLU's two passes, and a Llama block's steps."""

import copy
import runpy
import statistics
from pathlib import Path

import torch
import torch.nn.functional as F
from peers import inductor
from pointwise_suite import swiglu
from targets import target

import kgauge as kg

STEPS = 50


def interleaved_ms(steps, rounds):
    """The GPU's time for each step. The host runs ahead, as in a real training loop."""
    events = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(2_000_000)
            start.record()
            step()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {name: statistics.median(a.elapsed_time(b) for a, b in pairs[2:]) for name, pairs in events.items()}


def swiglu_passes():
    a, b, upstream = (torch.randn(4096, 14336, dtype=torch.bfloat16, device="cuda") for _ in range(3))
    inputs = a.requires_grad_(), b.requires_grad_()
    functions = {"eager": swiglu, **inductor(swiglu), "kgauge": kg.fuse(swiglu)}
    steps = {name: lambda f=f: torch.autograd.grad(f(*inputs), inputs, upstream) for name, f in functions.items()}
    peaks = {}
    for name, step in steps.items():
        torch.testing.assert_close(step(), steps["eager"](), rtol=2e-2, atol=2e-2)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        peaks[name] = (torch.cuda.max_memory_allocated() - before) >> 20
    ms = interleaved_ms(steps, 40)
    print(
        "SwiGLU forward and backward:", ", ".join(f"{name} {ms[name] * 1e3:.0f} µs, {peaks[name]} MiB" for name in ms)
    )
    target("≥ 1.4× eager", f"{ms['eager'] / ms['kgauge']:.2f}×", ms["eager"] >= 1.4 * ms["kgauge"])
    ratio = min(ms["Inductor"], ms["Inductor, PDL"]) / ms["kgauge"]
    target("≥ 0.97× the better Inductor", f"{ratio:.3f}×", ratio >= 0.97)
    target("no more peak memory than Inductor", f"{peaks['kgauge']} MiB", peaks["kgauge"] <= peaks["Inductor"])


def llama_steps():
    block, x, kwargs = runpy.run_path(str(Path(__file__).parent.parent / "examples/llama_block.py"))["make_block"](True)
    goal, losses = (0.5 * x).float(), {}

    def trainer(name, backend):
        model = copy.deepcopy(block)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        forward = torch.compile(model, backend=backend) if backend else model
        losses[name] = []

        def step():
            loss = F.mse_loss(forward(x, **kwargs).float(), goal)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses[name].append(loss.detach())

        return step

    backends = {"eager": None, "kgauge": kg.torch_backend, "torch.compile": "inductor"}
    ms = interleaved_ms({name: trainer(name, backend) for name, backend in backends.items()}, STEPS)
    curves = {name: torch.stack(values) for name, values in losses.items()}
    drift = {name: (curve / curves["eager"] - 1).abs().max().item() for name, curve in curves.items()}
    for name, curve in curves.items():
        loss = f"loss {curve[0]:.4f} to {curve[-1]:.4f}, at most {drift[name]:.3%} from eager's"
        print(f"Llama block, {name}: {ms[name]:.2f} ms a step; {loss}")
    target(
        "the loss follows eager's within one bfloat16 step (0.78%)", f"{drift['kgauge']:.3%}", drift["kgauge"] <= 2**-7
    )
    target("a step is faster than eager's", f"{ms['eager'] / ms['kgauge']:.3f}×", ms["kgauge"] < ms["eager"])


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    swiglu_passes()
    llama_steps()
