"""Trace, report, fuse, compare: a Hugging Face training step, and the edits that its report asks for.

    kgauge trace --ops train_qwen.py -o before.pftrace
    kgauge report before.pftrace --fuse
    kgauge trace --ops train_qwen.py -o after.pftrace -- norm loss rope
    kgauge report after.pftrace --against before.pftrace -o report.html

Without a GPU it trains a tiny model on sim.
"""

import sys

import torch
import torch.nn.functional as F
from transformers import Qwen3Config, Qwen3ForCausalLM
from transformers.models.qwen3 import modeling_qwen3 as qwen

import kgauge as kg


def fuse_norm():
    @kg.fuse
    def norm(x, weight, epsilon):
        wide = x.float()
        return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + epsilon)).to(x.dtype)

    qwen.Qwen3RMSNorm.forward = lambda self, x: norm(x, self.weight, self.variance_epsilon)


def fuse_rope():
    rotate = kg.fuse(lambda x, cos, sin: x * cos[:, None] + qwen.rotate_half(x) * sin[:, None])
    qwen.apply_rotary_pos_emb = lambda q, k, cos, sin: (rotate(q, cos, sin), rotate(k, cos, sin))


def fuse_swiglu():
    swiglu = kg.fuse(lambda gate, up: F.silu(gate) * up)
    qwen.Qwen3MLP.forward = lambda self, x: self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))


def fuse_loss():
    @kg.fuse
    def loss(logits, labels):
        following = F.pad(labels, (0, 1), value=-100)[:, 1:]
        return F.cross_entropy(logits.float().flatten(0, 1), following.flatten())

    qwen.Qwen3ForCausalLM.loss_function = lambda self, logits, labels, **_: loss(logits, labels)


EDITS = {"norm": fuse_norm, "loss": fuse_loss, "rope": fuse_rope, "swiglu": fuse_swiglu}


def make_model():
    torch.manual_seed(0)
    on_gpu = kg.current_platform() == "cuda"
    width, words, layers = (2048, 32_000, 4) if on_gpu else (64, 100, 1)
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": width // 16}
    config = Qwen3Config(
        vocab_size=words, hidden_size=width, intermediate_size=3 * width, num_hidden_layers=layers, **heads
    )
    with torch.device("cuda" if on_gpu else "cpu"):
        return Qwen3ForCausalLM(config).bfloat16(), torch.randint(words, (8, 1024) if on_gpu else (2, 8))


def make_step():
    model, tokens = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    causal = {"full_attention": None}  # or transformers waits for the GPU, to look for packed sequences

    def step(batch=tokens):
        loss = model(batch, labels=batch, attention_mask=causal, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


if __name__ == "__main__":
    for name in sys.argv[1:]:
        EDITS[name]()
    step = make_step()
    for _ in range(10):
        loss = step()
    print(f"The loss is {loss.item():.3f}")
