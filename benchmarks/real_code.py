"""Model code as it is normally written, beside Inductor; and an optimiser step beside torch's fused one."""

import functools
import math
import statistics
import time

import torch
import torch.nn.functional as F
from peers import inductor, timed, with_backward
from pointwise_suite import as_tuple
from targets import target

import kgauge as kg


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def rope_halves(q, k, cos, sin):
    def turned(x):
        return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), -1)

    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + turned(q) * sin, k * cos + turned(k) * sin


def rope_pairs(q, k, cos, sin):
    def turned(x):
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)

    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + turned(q) * sin, k * cos + turned(k) * sin


def bias_dropout_residual(x, bias, residual):
    return F.dropout(x + bias, 0.1) + residual


def to_fp8(x, scale):
    return (x.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn)


def to_fp8_with_transpose(x, scale):
    y = to_fp8(x, scale)
    return y, y.t().contiguous()


def heads():
    return random(4, 2048, 32, 128).transpose(1, 2), random(4, 2048, 8, 128).transpose(1, 2)


def rope_arguments():
    return *heads(), random(1, 2048, 128), random(1, 2048, 128)


def fp8_arguments():
    return random(8192, 4096), torch.tensor(96.5, device="cuda")


CASES = {
    "RoPE, halves": (rope_halves, rope_arguments),
    "RoPE, halves, with backward": (rope_halves, lambda: (*rope_arguments(), heads())),
    "RoPE, pairs": (rope_pairs, rope_arguments),
    "RoPE, pairs, with backward": (rope_pairs, lambda: (*rope_arguments(), heads())),
    "bias + dropout + residual": (
        bias_dropout_residual,
        lambda: (random(8192, 4096), random(4096), random(8192, 4096)),
    ),
    "FP8 with a tensor scale": (to_fp8, fp8_arguments),
    "FP8 with its transpose": (to_fp8_with_transpose, fp8_arguments),
}


def prepare(case):
    function, make = CASES[case]
    entries = {"eager": function, **inductor(function), "kgauge": kg.fuse(function)}
    if case.endswith("backward"):
        entries = {name: with_backward(entry, 2) for name, entry in entries.items()}
    args = make()
    found = {name: as_tuple(entry(*args)) for name, entry in entries.items()}
    for ours, wanted in zip(found["kgauge"], found["eager"], strict=True):
        if function is bias_dropout_residual:
            assert abs((ours == args[2]).float().mean() - (wanted == args[2]).float().mean()) < 1e-3
        else:
            torch.testing.assert_close(ours.float(), wanted.float(), rtol=0.02, atol=0.07)
    return entries, lambda: [make() for _ in range(4)]


def adamw(p, g, m, v, rate, step):
    p.mul_(1 - rate * 0.01)
    m.lerp_(g, 0.1)
    v.mul_(0.999).addcmul_(g, g, value=0.001)
    p.addcdiv_(m, (v.sqrt() / math.sqrt(1 - 0.999**step)).add_(1e-8), value=-rate / (1 - 0.9**step))


def wall_us(entries, calls, rounds, *, wait):
    """Each entry gets the number of its call. The entries take turns."""
    times = {name: [] for name in entries}
    for turn in range(rounds):
        for name, entry in entries.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for call in range(calls):
                entry(1 + turn * calls + call)
            if wait:
                torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) / calls * 1e6)
    return {name: statistics.median(samples) for name, samples in times.items()}


@torch.no_grad()
def optimiser_steps():
    layer = [(768, 768)] * 4 + [(3072, 768), (768, 3072)] + [(768,)] * 7 + [(3072,)]
    params = [torch.randn(shape, device="cuda") for shape in layer * 32]
    grads, theirs = [torch.randn_like(p) for p in params], [p.clone() for p in params]
    state = [[torch.zeros_like(p) for p in params] for _ in range(2)]
    for p, g in zip(theirs, grads, strict=True):
        p.grad = g
    optimiser, fused = torch.optim.AdamW(theirs, 1e-3, fused=True), kg.fuse(adamw)
    entries = {
        "torch": lambda step: optimiser.step(),
        "kgauge": lambda step: fused.foreach(params, grads, *state, 1e-3, step),
    }
    times = wall_us(entries, 1, 21, wait=True)
    torch.testing.assert_close(params, theirs)
    figure = f"{times['kgauge'] / 1e3:.2f} ms against {times['torch'] / 1e3:.2f}"
    target(
        f"AdamW over {len(params)} tensors, host time included, ≤ torch's fused",
        figure,
        times["kgauge"] <= times["torch"],
    )

    one = functools.partial(fused, params[6], grads[6], state[0][6], state[1][6])
    host = wall_us(
        {"fixed": lambda call: one(1e-3, 5), "changing": lambda call: one(1e-3 / call, call)}, 300, 15, wait=False
    )
    figure = f"{host['changing']:.1f} µs against {host['fixed']:.1f}"
    target("a changing learning rate costs under 5 µs more", figure, host["changing"] - host["fixed"] < 5)


def main():
    rows, columns = timed(prepare, list(CASES)), ("eager", "Inductor", "Inductor, PDL", "kgauge")
    print(f"{torch.cuda.get_device_name()}; µs per call\n\n| case | {' | '.join(columns)} |\n|---{'|---:' * 4}|")
    for case, row in rows.items():
        print(f"| {case} | {' | '.join(f'{row[name]:.1f}' for name in columns)} |")
    print()
    for case in CASES:
        ratio = min(row["Inductor"], row["Inductor, PDL"]) / row["kgauge"] if (row := rows.get(case)) else math.nan
        target(f"{case} ≥ 0.97× the better Inductor", f"{ratio:.2f}×", ratio >= 0.97)
    optimiser_steps()


if __name__ == "__main__":
    main()
