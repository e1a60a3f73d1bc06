"""A CI gate in three commands, shown on a change that makes a function slower. Without a GPU it runs on sim.

This is the benchmark file too. In real CI the two runs are of two commits; here a variable stands for the change.
"""

import os
import subprocess
import sys
import tempfile

import numpy as np

import kgauge as kg


def bench_square():
    if kg.current_platform() == "cuda":
        import torch

        x = torch.rand(1 << 24, device="cuda")
    else:
        x = np.random.default_rng(0).random(1 << 15, np.float32)
    changed = "PULL_REQUEST" in os.environ
    return kg.Case({"square": lambda x: (x**0.25 + 0) ** 8 if changed else x * x}, args=(x,))


def kgauge(*arguments, **variables):
    return subprocess.run([sys.executable, "-m", "kgauge", *arguments], env=os.environ | variables).returncode


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        old, new = f"{folder}/main.json", f"{folder}/pull_request.json"
        kgauge("bench", __file__, "--quiet", "--json", old)  # add --repeat 3 to measure the noise between runs
        kgauge("bench", __file__, "--quiet", "--json", new, PULL_REQUEST="1")
        status = kgauge("compare", old, new, "--fail-above", "5%", "--markdown")
    print(f"\nkgauge compare exited with {status}; 1 fails the job.")
