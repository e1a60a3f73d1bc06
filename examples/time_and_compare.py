"""Time one function, then compare three ways to write it. Without a GPU it runs on sim."""

import numpy as np

import kgauge as kg

if kg.current_platform() == "cuda":
    import torch

    x = torch.randn(4096, 4096, device="cuda")
else:
    x = np.random.default_rng(0).standard_normal((256, 256), np.float32)


def polynomial(x):
    return 3 * x * x * x + 2 * x * x + x


def horner(x):
    return ((3 * x + 2) * x + 1) * x


def mistaken(x):
    return (3 * x + 2) * x + 1


print(kg.bench(polynomial, (x,), nbytes=2 * x.nbytes), end="\n\n")
print(kg.compare({"plain": polynomial, "horner": horner, "mistaken": mistaken}, (x,), check=kg.close()))
