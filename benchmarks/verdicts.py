"""How often kg.compare finds a difference that is not there, and misses one that is, in each mode and cache setting.

Run it on a GPU, with torch. An argument sets the number of comparisons for each figure, 100 by default.
"""

import collections
import functools
import itertools
import sys

import torch
from targets import target
from timers import recorded_us

import kgauge as kg

SETTINGS = [{"mode": mode, "cache": cache} for mode in ("loop", "graph") for cache in ("cold", "warm", "rotate")]
# Elements and kernels. Luck matters most to short work, and a graph has more of it between its kernels.
WORK = ((1 << 20, 1), (1 << 20, 3), (1 << 23, 1), (1 << 25, 1))


def allocating(kernels, x):
    for _ in range(kernels):
        x = x.sin()
    return x


def writing(kernels, x, out):
    for _ in range(kernels):
        torch.sin(x, out=out)


def identical(repeats):
    arrays = {size: [torch.randn(size, device="cuda") for _ in range(2)] for size, _ in WORK}
    for options, (function, count) in itertools.product(SETTINGS, ((allocating, 1), (writing, 2))):
        found = collections.Counter()
        for size, kernels in itertools.islice(itertools.cycle(WORK), repeats):
            entries = {name: functools.partial(function, kernels) for name in "ab"}
            found[kg.compare(entries, arrays[size][:count], **options)["b"].verdict] += 1
        false, label = found["faster"] + found["slower"], ", ".join([*options.values(), function.__name__])
        figure = f"{false} of {repeats} differ, {found['same']} are the same"
        target(f"{label}: at most 5% of identical pairs differ", figure, false <= 0.05 * repeats)


def slowdown(repeats):
    """The second entry covers as many more elements as make CUPTI's cold records differ by 3%."""
    count, x = 1 << 24, torch.randn(1 << 24 | 1 << 21, device="cuda")
    base_us, wider_us = (recorded_us(x[:n].sin, True) for n in (count, count * 11 // 10))
    longer = count + round(0.03 * base_us / (wider_us - base_us) * count / 10 / 1024) * 1024
    entries = {"a": lambda x: x[:count].sin(), "b": lambda x: x[:longer].sin()}
    for options in SETTINGS:
        found = [kg.compare(entries, (x,), **options)["b"] for _ in range(repeats)]
        caught, typical = sum(b.verdict == "slower" for b in found), sorted(b.speedup for b in found)[repeats // 2]
        figure = f"{caught} of {repeats} times, as {1 / typical - 1:.1%}"
        target(
            f"{', '.join(options.values())}: a 3% slowdown is found 90% of the time", figure, caught >= 0.9 * repeats
        )


if __name__ == "__main__":
    if kg.current_platform() != "cuda":
        sys.exit("This benchmark needs a GPU.")
    print(torch.cuda.get_device_name())
    for section in (identical, slowdown):
        section(int(sys.argv[1]) if sys.argv[1:] else 100)
