"""SwiGLU four ways. Run it with `kgauge bench examples/swiglu.py`."""

import numpy as np

import kgauge as kg


def bench_swiglu():
    if kg.current_platform() == "sim":  # no GPU: small NumPy arrays, and no torch

        def swiglu(a, b):
            return a / (1 + np.exp(-a)) * b

        a, b = np.random.default_rng(0).standard_normal((2, 64, 1024), np.float32)
        entries = {"numpy": swiglu}
    else:
        import torch
        import torch.nn.functional as F

        def swiglu(a, b):
            return F.silu(a) * b

        a, b = (torch.randn(4096, 14336, dtype=torch.bfloat16, device="cuda") for _ in range(2))
        entries = {"torch eager": swiglu, "torch.compile": torch.compile(swiglu)}

    entries["kgauge vector"] = kg.fuse(swiglu, schedule="vector")
    entries["kgauge tma"] = kg.fuse(swiglu, schedule="tma")
    return kg.Case(entries, args=(a, b), nbytes=3 * a.nbytes, check=kg.close())
