"""Traces a Llama block, fuses all that lies between its matmuls, and shows the gain. It needs `transformers`."""

import logging

import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

import kgauge as kg


def make_block(on_gpu):
    """One block with random weights, its input, and its other arguments: Llama 3 8B's sizes, or tiny ones for sim."""
    tokens, hidden, inner, heads = (4096, 4096, 14336, 32) if on_gpu else (8, 64, 128, 4)
    config = LlamaConfig(
        hidden_size=hidden,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        attn_implementation="sdpa",
    )
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        block = LlamaDecoderLayer(config, layer_idx=0).bfloat16()
        x = torch.randn(1, tokens, hidden, dtype=torch.bfloat16)
        return block, x, {"position_embeddings": LlamaRotaryEmbedding(config)(x, torch.arange(tokens)[None])}


@torch.no_grad()
def main():
    block, x, kwargs = make_block(kg.current_platform() == "cuda")
    fused = torch.compile(block, backend=kg.torch_backend)  # or backend="kgauge"

    print("What was fused:")
    logging.basicConfig(format="  %(message)s")
    logging.getLogger("kgauge").setLevel(logging.INFO)
    fused(x, **kwargs)
    logging.getLogger("kgauge").setLevel(logging.WARNING)

    for name, model in {"eager": block, "fused": fused}.items():
        model(x, **kwargs)
        with kg.trace() as trace, kg.zone(name):
            model(x, **kwargs)
        print(f"\nWhere the time goes, {name}:")
        for label, row in sorted(trace.summary().items(), key=lambda item: -item[1].total_us)[:10]:
            print(f"  {row.total_us:9.1f} µs  {row.count:3}×  {label[:80]}")

    result = kg.compare({"eager": block, "fused": fused}, (x,), kwargs=kwargs, check=kg.close(rtol=0.05))["fused"]
    print(f"\nOn {kg.current_platform()}, the fused block is {result.verdict}: {result.speedup:.2f}× eager's speed.")


if __name__ == "__main__":
    main()
