"""kg.autotune in place of triton.autotune on Liger's kernels: the same results, and picks that are as fast.

It needs a GPU and `pip install liger-kernel`. Names of operations as arguments pick those. `--no-peer` only tunes.
"""

import os
import statistics
import sys
import tempfile

import torch
import triton
from targets import target
from triton.testing import do_bench

import kgauge as kg

# DyT's partial sums of alpha's gradient lie in other places for each block size.
EXCUSES = {"_dyt_bwd_kernel": {"scratch": ["DA"]}}


class Both:
    """Stands where Liger has an autotuned kernel, and launches it through either tuner."""

    using, launched = "kgauge", {}

    def __init__(self, kernel, options, peer=triton.autotune):
        self.kernel, self.options = kernel, options
        ours = kg.autotune(**options, **EXCUSES.get(kernel.__name__, {}))
        self.tuners = {"kgauge": ours(kernel), "triton": peer(**options)(kernel)}

    def __getattr__(self, name):
        return getattr(self.tuners[self.using], name)

    def __getitem__(self, grid):
        def launch(*args, **kwargs):
            self.tuners[self.using][grid](*args, **kwargs)
            self.launched[self] = args, {**kwargs, "grid": grid}

        return launch

    def pick_of(self, tuner, args, kwargs):
        config = self.tuners[tuner].best_config

        def run():
            if config.pre_hook:
                config.pre_hook(dict(zip(self.kernel.arg_names, args, strict=False)) | kwargs | config.all_kwargs())
            self.kernel.run(*args, **kwargs, **config.all_kwargs(), warmup=False)

        return run


def random(*shape, scale=1.0):
    return (scale * torch.randn(shape, device="cuda")).bfloat16().requires_grad_()


def with_gradients(function, *args):
    out = function.apply(*args)
    return [out, *torch.autograd.grad(out, [a for a in args if a.requires_grad], torch.randn_like(out))]


def dyt():
    from liger_kernel.ops.dyt import LigerDyTFunction

    return with_gradients(LigerDyTFunction, random(4096, 4096), random(1), random(4096), random(4096))


def mlp():
    from liger_kernel.ops.mlp import LigerMLPFunction

    args = random(2, 1024, 1024), *(random(*shape, scale=0.03) for shape in ((2048, 1024), (2048, 1024), (1024, 2048)))
    return [*with_gradients(LigerMLPFunction, *args), LigerMLPFunction.apply(*(a.detach() for a in args))]


def int2_matmul():
    from liger_kernel.ops.experimental.mm_int8int2 import matmul

    a = torch.randint(-127, 127, (1024, 2048), device="cuda", dtype=torch.int8)
    return [matmul(a, torch.randint(0, 255, (512, 2048), device="cuda", dtype=torch.uint8))]


def run(operation, tuner):
    Both.using = tuner
    torch.manual_seed(0)
    return operation()


def report(operation, with_peer):
    Both.launched.clear()
    ours = run(operation, "kgauge")
    assert Both.launched, "Liger was imported before triton.autotune was replaced"
    if with_peer:
        why = kg.close().difference(ours, run(operation, "triton"))
        target(f"{operation.__name__} gives Triton's result", why or f"in all {len(ours)} arrays", not why)
    for both, (args, kwargs) in Both.launched.items():
        name, result = both.kernel.__name__, both.tuners["kgauge"].last_result
        print(f"{name}: {result}")
        if name in EXCUSES:
            options = {option: value for option, value in both.options.items() if option not in ("configs", "key")}
            unexcused = kg.tune(both.kernel, both.options["configs"], args, kwargs=kwargs, **options)
            print(f"  without {EXCUSES[name]}:", *unexcused.warnings)
        if with_peer:
            picks = [both.pick_of(tuner, args, kwargs) for tuner in ("triton", "kgauge")]
            rounds = [[1e3 * do_bench(pick, 2, 10, return_mode="median") for pick in picks] for _ in range(7)]
            theirs, ours = map(statistics.median, zip(*rounds, strict=True))
            figure = f"{ours:.2f} µs against {theirs:.2f}"
            target(f"{name}: by do_bench, the pick is within 3% of Triton's", figure, ours <= 1.03 * theirs)


if __name__ == "__main__":
    triton.autotune = lambda configs, key, **rest: lambda kernel: Both(kernel, {"configs": configs, "key": key, **rest})
    print(torch.cuda.get_device_name())
    names = [name for name in sys.argv[1:] if not name.startswith("--")]
    with tempfile.TemporaryDirectory() as os.environ["KGAUGE_CACHE_DIR"]:
        for operation in (dyt, mlp, int2_matmul):
            if operation.__name__ in names or not names:
                report(operation, "--no-peer" not in sys.argv)
