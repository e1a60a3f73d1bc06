"""Records what a release offers and stores: `python tests/released/record.py FOLDER`, in a checkout of that release."""

import dataclasses
import inspect
import itertools
import operator
import pickle
import sys
import time
from pathlib import Path

import numpy as np
import typer

import kgauge as kg
from kgauge.cli.app import build_app
from kgauge.integrations import triton_scopes

SQUARE = """#include <kgauge/scope.cuh>
__global__ void square(float* x) {
  KG_TRACE_KERNEL();
  KG_SCOPE("store");
  x[threadIdx.x] *= x[threadIdx.x];
}"""


def parameters(name, function):
    """Each parameter with its position if it has one, and again with its default if it has one."""
    for at, p in enumerate(inspect.signature(function).parameters.values()):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            continue
        yield f"{name}({at}:{p.name})" if p.kind < p.VAR_POSITIONAL else f"{name}({p.name})"
        if isinstance(p.default, str | int | float | tuple | None):
            yield f"{name}({p.name}={p.default!r})"


def members(name, kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for member in (member for member in [*fields, *dir(kind)] if not member.startswith("_")):
        yield f"{name}.{member}"
        method = getattr(kind, member, None)
        if inspect.isfunction(method) and method.__module__.startswith("kgauge"):
            yield from parameters(f"{name}.{member}", method)


def flags(name, command):
    yield name
    for parameter in command.params:
        yield from (f"{name} {flag}" for flag in parameter.opts if flag.startswith("-"))
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {word}", subcommand)


def interface():
    """Public names, members, parameters and command-line flags."""
    found = {f"triton_scopes.{name}" for name in triton_scopes.__all__}
    found |= set(flags("kgauge", typer.main.get_command(build_app([]))))
    for name in set(dir(kg)) - {"__version__"}:
        thing = getattr(kg, name)
        found.add(name)
        if inspect.isclass(thing) and issubclass(thing, BaseException):
            found |= {f"{name} < {base.__name__}" for base in thing.__mro__[1:-3]}
            continue
        if inspect.isclass(thing):
            found |= set(members(name, thing))
        if inspect.isfunction(thing) or name in ("Kernel", "Case", "Runner", "RunTiming", "TensorMap", "Worker"):
            found |= set(parameters(name, thing))
    return found


def other_objects():
    """One of each public kind that can be pickled, beside the results of timing and tuning."""
    x, kernel = np.ones(64, np.float32), kg.Kernel(SQUARE, "square")
    with kg.trace(records_per_warp=16) as trace, kg.zone("step"):
        kernel.launch(1, 64, x)
    counted = kg.CountedKernel("copy", {"dram__bytes_read.sum": 4096.0}, duration_us=2.5)
    runners = [kg.Runner("round", np.round), kg.Runner("floor", np.floor)]
    return {
        "trace": trace,
        "summary": trace.summary(),
        "kernel": kernel,
        "fused": kg.fuse(operator.mul, schedule="strided"),
        "plan": kg.fuse(operator.mul).plan(x, x),
        "autotuned": kg.autotune({"decimals": [1, 2]}, check=False)(np.round),
        "autotuned kernel": kg.autotune({"block": [64]}, grid=1)(kernel),
        "runners": kg.autotune_runners(runners, check=False),
        "case": kg.Case({"sin": np.sin}, (x,), check=kg.close(rtol=0.5)),
        "search": kg.search({"n": [3, 1, 2]}, operator.itemgetter("n")),
        "counts": kg.CountReport((counted,), tuple(counted.values), 1, "NVIDIA H100", "GH100", "cold"),
        "warned": kg.bench(next, (map(time.sleep, itertools.cycle([0, 0.004])),), max_time_s=0),
        "error": kg.CompileError("no such name", "the log", 3),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "interface.txt").write_text("".join(f"{line}\n" for line in sorted(interface())))
    (folder / "other_objects.pickle").write_bytes(pickle.dumps(other_objects()))
