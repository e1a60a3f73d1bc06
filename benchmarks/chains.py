"""Chains with reductions as model code writes them, and their arguments for a number of tokens."""

import torch
import torch.nn.functional as F

WIDTH, HEAD = 4096, 128


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def to_fp8(x):
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-10) / 448
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def to_fp8_in_groups(x):
    values, scales = to_fp8(x.unflatten(-1, (-1, 128)))
    return values.flatten(-2), scales.squeeze(-1)


def add_norm(x, residual, weight):
    residual = x + residual
    return rms_norm(residual, weight), residual


def add_norm_fp8(x, residual, weight):
    y, residual = add_norm(x, residual, weight)
    return *to_fp8(y), residual


def add_norm_fp8_in_groups(x, residual, weight):
    y, residual = add_norm(x, residual, weight)
    return *to_fp8_in_groups(y), residual


def swiglu_fp8_in_groups(x):
    gate, up = x.chunk(2, -1)
    return to_fp8_in_groups(F.silu(gate) * up)


def qk_norm_rope(qkv, q_weight, k_weight, cos, sin):
    def turned(x):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin

    q, k, _ = qkv.unflatten(-1, (-1, HEAD)).split((32, 8, 8), 1)
    return turned(rms_norm(q, q_weight)), turned(rms_norm(k, k_weight))


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.float(), labels, reduction="none")


def with_residual(tokens):
    return random(tokens, WIDTH), random(tokens, WIDTH), random(WIDTH)


def logits_and_labels(rows):
    return random(rows, 128_256), torch.randint(128_256, (rows,), device="cuda")


SERVING = {
    "add + RMSNorm": (add_norm, with_residual),
    "the same + per-token FP8": (add_norm_fp8, with_residual),
    "the same + FP8 in groups": (add_norm_fp8_in_groups, with_residual),
    "SwiGLU + FP8 in groups": (swiglu_fp8_in_groups, lambda n: (random(n, 2 * 14_336),)),
    "QK-norm + RoPE": (
        qk_norm_rope,
        lambda n: (random(n, 48 * HEAD), random(HEAD), random(HEAD), random(n, 1, HEAD), random(n, 1, HEAD)),
    ),
    "LayerNorm": (layer_norm, lambda n: (random(n, WIDTH), random(WIDTH), random(WIDTH))),
    "cross-entropy": (cross_entropy, lambda n: logits_and_labels(n // 4)),
}


def sandwich_norm(x, residual, after, before):
    residual = residual + rms_norm(x, 1 + after)
    return rms_norm(residual, 1 + before), residual


def modulated_norm(x, shift, scale):
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale[:, None]) + shift[:, None]


def gated_norm(x, gate, weight):
    return rms_norm((x * F.silu(gate)).unflatten(-1, (8, -1)), weight.view(8, -1)).flatten(-2)


def capped_softmax(scores, mask):
    return (torch.tanh(scores / 50) * 50 + mask).softmax(-1, dtype=torch.float32).to(scores.dtype)


def group_norm_silu(x, weight, bias):
    return F.silu(F.group_norm(x, 32, weight, bias))


def post_norm(x, bias, residual, weight, shift):
    return layer_norm(x + bias + residual, weight, shift)


def gated_norm_of_heads(x, gate, weight):
    return (rms_norm(x, weight) * F.silu(gate.float())).to(x.dtype)


def log_probability_and_entropy(logits, labels):
    logs = (logits.float() / 0.7).log_softmax(-1)
    return logs.gather(-1, labels[:, None]), -(logs.exp() * logs).sum(-1)


def to_mxfp8(x):
    blocks = x.float().unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp(-127, 127)
    return (blocks / exponents.exp2()).to(torch.float8_e4m3fn).flatten(-2), (exponents + 127).to(torch.uint8)


def response_norm(x, weight, bias):
    sizes = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
    return weight * (x * (sizes / (sizes.mean(-1, keepdim=True) + 1e-6))) + bias + x


OTHER_MODELS = {
    "two norms around a residual (Gemma)": (
        sandwich_norm,
        lambda n: (random(n, 2304), random(n, 2304), random(2304), random(2304)),
    ),
    "modulated LayerNorm (DiT)": (
        modulated_norm,
        lambda n: (random(8, n // 4, 1152), random(8, 1152), random(8, 1152)),
    ),
    "gated norm in groups (Mamba-2)": (gated_norm, with_residual),
    "capped, masked softmax": (capped_softmax, lambda n: (random(n // 256, 1024, 1024), random(1024, 1024))),
    "GroupNorm + SiLU (U-Net)": (group_norm_silu, lambda n: (random(n // 512, 320, 64, 64), random(320), random(320))),
    "bias + residual + LayerNorm (BERT)": (
        post_norm,
        lambda n: (random(4 * n, 1024), random(1024), random(4 * n, 1024), random(1024), random(1024)),
    ),
    "gated norm of heads (Qwen3-Next)": (
        gated_norm_of_heads,
        lambda n: (random(n, 32, HEAD), random(n, 32, HEAD), random(HEAD)),
    ),
    "log-probability and entropy (PPO)": (
        log_probability_and_entropy,
        lambda n: (random(n // 2, 32_000), torch.randint(32_000, (n // 2,), device="cuda")),
    ),
    "MXFP8 in blocks of 32": (to_mxfp8, lambda n: (random(n, 7168),)),
    "global response norm (ConvNeXt V2)": (
        response_norm,
        lambda n: (random(n // 128, 28, 28, 768), random(768), random(768)),
    ),
}


def channel_norm(x, weight, bias):
    centred = x - x.mean(1, keepdim=True)
    spread = (centred.pow(2).mean(1, keepdim=True) + 1e-6).sqrt()
    return weight[:, None, None] * (centred / spread) + bias[:, None, None]


def mean_embedding(hidden, mask):
    weights = mask[..., None].to(hidden.dtype)
    return F.normalize((hidden * weights).sum(1) / weights.sum(1).clamp(min=1e-9), dim=-1)


def distillation_loss(student, teacher):
    ours, theirs = ((logits.float() / 2).log_softmax(-1) for logits in (student, teacher))
    return F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)


def softmax_with_sink(scores, sinks):
    scores, sinks = scores.float() * 0.125, sinks.float()[:, None, None]
    top = torch.maximum(scores.amax(-1, keepdim=True), sinks)
    terms = (scores - top).exp()
    return (terms / (terms.sum(-1, keepdim=True) + (sinks - top).exp())).bfloat16()


def mixed_experts(outputs, logits, residual):
    shares = logits.float().softmax(-1).to(outputs.dtype)
    return residual + (outputs * shares[..., None]).sum(1)


HELD_OUT = {
    "LayerNorm over channels (SAM)": (
        channel_norm,
        lambda n: (random(n // 256, 256, 64, 64), random(256), random(256)),
    ),
    "masked mean, normalised (sentence embeddings)": (
        mean_embedding,
        lambda n: (random(n // 32, 512, 768), random(n // 32, 512) > -1),
    ),
    "KL divergence of two logits (distillation)": (
        distillation_loss,
        lambda n: (random(n // 4, 32_000), random(n // 4, 32_000)),
    ),
    "softmax with a sink (gpt-oss)": (softmax_with_sink, lambda n: (random(n // 128, 1024, 512), random(n // 128))),
    "weighted sum of eight experts (MoE)": (
        mixed_experts,
        lambda n: (random(n, 8, 2048), random(n, 8), random(n, 2048)),
    ),
}
"""The scheduler's heuristics were not tuned on these."""
