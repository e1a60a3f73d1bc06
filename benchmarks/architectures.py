"""Models of transformers and timm, built from configs. Each gives a model and its inputs, with labels."""

import torch
import transformers as hf


def language(config, batch, length, kind=hf.AutoModelForCausalLM):
    tokens = torch.randint(3, config.vocab_size, (batch, length))
    return kind.from_config(config), {"input_ids": tokens, "labels": tokens}


def images(batch, side):
    return {"pixel_values": torch.randn(batch, 3, side, side), "labels": torch.randint(2, (batch,))}


def vision(config, batch, side=224):
    return hf.AutoModelForImageClassification.from_config(config), images(batch, side)


def channels_last(model, inputs):
    pixels = inputs["pixel_values"].contiguous(memory_format=torch.channels_last)
    return model.to(memory_format=torch.channels_last), inputs | {"pixel_values": pixels}


class FromTimm(torch.nn.Module):
    def __init__(self, name, **options):
        import timm

        super().__init__()
        self.net = timm.create_model(name, num_classes=10, **options)
        self.net.get_classifier().reset_parameters()  # some start at zero, which would hide every error

    def forward(self, pixel_values, labels=None):
        logits = self.net(pixel_values)
        return {"logits": logits, "loss": None if labels is None else torch.nn.functional.cross_entropy(logits, labels)}


def decoder(width, **more):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 16, "num_key_value_heads": 8}
    return (
        sizes | {"num_hidden_layers": 4, "head_dim": width // 16, "use_cache": False, "attention_dropout": 0.1} | more
    )


MAIN = {
    "Qwen3": lambda: language(hf.Qwen3Config(**decoder(2048, vocab_size=151_936)), 8, 1024),
    "Llama": lambda: language(hf.LlamaConfig(**decoder(2048, vocab_size=32_000)), 8, 1024),
    "GPT-2": lambda: language(hf.GPT2Config(n_layer=4, use_cache=False), 8, 1024),
    "ViT": lambda: vision(hf.ViTConfig(num_hidden_layers=4, num_labels=1000, hidden_dropout_prob=0.1), 128),
    "ResNet": lambda: channels_last(*vision(hf.ResNetConfig(num_labels=1000), 128)),
}

_SMALL = decoder(512, vocab_size=8192, num_hidden_layers=2)
OTHERS = {
    "BERT": lambda: language(hf.BertConfig(num_hidden_layers=2), 16, 256, hf.AutoModelForMaskedLM),
    "T5": lambda: language(
        hf.T5Config(num_layers=2, decoder_start_token_id=0, use_cache=False), 16, 256, hf.AutoModelForSeq2SeqLM
    ),
    "Gemma 2": lambda: language(hf.Gemma2Config(**_SMALL), 16, 256),
    "Phi-3": lambda: language(hf.Phi3Config(**_SMALL, pad_token_id=0), 16, 256),
    "GPT-NeoX": lambda: language(
        hf.GPTNeoXConfig(
            hidden_size=512, intermediate_size=2048, num_attention_heads=8, num_hidden_layers=2, use_cache=False
        ),
        16,
        256,
    ),
    "OLMo 2": lambda: language(hf.Olmo2Config(**_SMALL), 16, 256),
    "Swin": lambda: vision(hf.SwinConfig(depths=[2, 2], num_heads=[3, 6], num_labels=1000), 32),
    "ConvNeXt": lambda: (FromTimm("convnext_atto", depths=(1, 1, 1, 1), ls_init_value=1.0), images(64, 128)),
    "MobileNetV3": lambda: channels_last(FromTimm("mobilenetv3_small_050"), images(64, 128)),
    "MLP-Mixer": lambda: (FromTimm("mixer_s32_224"), images(64, 224)),
}
"""The backend was not tuned on these."""


def without_dropout(model):
    """Training mode otherwise stays on, as for batch norm."""
    for module in model.modules():
        for name in ("p", "dropout", "attention_dropout", "drop_prob", "drop_rate", "dropout_prob"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    return model
