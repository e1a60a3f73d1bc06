"""Tries `fuse` on the chains of operators in a trace: builds each at the recorded shapes, checks it, and times it."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import kgauge
from kgauge.compat import torch_tracing
from kgauge.display.table import Parts, Table, clipped
from kgauge.errors import KgaugeError, TraceError, describe_error
from kgauge.measure.compare import compare
from kgauge.runtime.selection import current_platform
from kgauge.timeline.analysis.attribution import Attribution, dtype_name
from kgauge.timeline.analysis.breakdown import time_label
from kgauge.timeline.analysis.chains import (
    ChainCandidate,
    ChainStep,
    OnDevice,
    OperatorChain,
    TensorLayout,
    Use,
    candidates,
    substituted,
)
from kgauge.timeline.analysis.listing import Listing
from kgauge.verify.tolerances import close

MAX_SHAPES = 4
_DEVICES = ("cpu", "cuda")  # by torch's number
_INDEXES, _NEEDS_POSITIVE = (
    re.compile("index|gather|scatter|embedding|take|nll_loss"),
    re.compile("log|sqrt|pow|acos|asin|atanh"),
)
_SCALAR_TYPES = {0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "float16", 6: "float32", 7: "float64"}
_SCALAR_TYPES |= {11: "bool", 15: "bfloat16", 23: "float8_e5m2", 24: "float8_e4m3fn"}
_ENUMS = {
    "ScalarType": _SCALAR_TYPES,
    "Layout": {0: "strided"},
    "MemoryFormat": dict(enumerate(("contiguous_format", "preserve_format", "channels_last", "channels_last_3d"))),
}
# What a chain that cannot be rebuilt, or that torch refuses on made-up values, raises.
_REFUSALS = (KgaugeError, RuntimeError, LookupError, TypeError, ValueError, AttributeError)


@dataclasses.dataclass(frozen=True)
class Fusion:
    """A chain of operators, over all its runs in the trace. The times include its backward pass, if it had one."""

    file: str
    line: int
    text: str  # that line's code
    lines: tuple[str, ...]  # all of the chain's
    ops: tuple[str, ...]
    count: int
    total_us: float  # in the trace
    fused_us: float  # that, less what fusing saved when the two were timed side by side

    @property
    def saved_us(self) -> float:
        return self.total_us - self.fused_us


class Fusions(Listing[Fusion]):
    """The largest saving first. `notes` says which chains were tried and left out, and why."""

    def __init__(self, fusions: Sequence[Fusion], notes: Sequence[str], platform: str) -> None:
        super().__init__(sorted(fusions, key=lambda fusion: -fusion.saved_us))
        self.notes, self._unit = tuple(notes), f"{time_label(platform)} µs"

    def _table(self, limit: int) -> Table:
        rows = [
            [f.lines[0], clipped(" ".join(op.removeprefix("aten::") for op in f.ops), 60), f"{f.count:,}"]
            + [f"{us:,.1f}" for us in (f.total_us, f.fused_us, f.saved_us)]
            for f in self[:limit]
        ]
        return Table(("line", "operators", "runs", self._unit, "fused", "saved"), rows, range(2, 6))

    def _parts(self) -> Parts:
        yield from super()._parts()
        yield from (f"Note: {note}" for note in self.notes)


def try_fusions(of: Attribution, limit: int) -> Fusions:
    if not len(of.operators.storages) and len(of.operators.rows):
        raise TraceError("Finding fusions needs each tensor's storage, which only kgauge's own traces of torch hold.")
    if len(of.operators.rows) and of.platform != current_platform():
        raise TraceError(
            f"This trace ran on {of.platform}, so its fusions must be timed there, not on {current_platform()}."
        )
    device, joinable = _DEVICES[of.platform == "cuda"], dict[object, bool]()

    def can_join(alone: OperatorChain) -> bool:
        step, kinds = alone.steps[0], tuple((layout.dtype, layout.device) for layout, _ in alone.inputs)
        if (key := (step.name, step.overload, kinds)) not in joinable:
            joinable[key] = step.name.startswith("aten::") and _is_fusable(alone, device)
        return joinable[key]

    fusions, notes = [], []
    for candidate in candidates(of, can_join)[:limit]:
        try:
            fusions.append(_tried(candidate, device))
        except _REFUSALS as error:
            notes.append(
                f"The {len(candidate.ops)} operators at {candidate.places[0]} are left out. {describe_error(error)}"
            )
    return Fusions(fusions, notes, of.platform)


def _fuse(function: Callable[..., Any]) -> Any:
    # By its public name, since the compiler is built on this part and not under it.
    return getattr(kgauge, "fuse")(function)  # noqa: B009


def _is_fusable(alone: OperatorChain, device: str) -> bool:
    import torch

    try:
        if any(_DEVICES[layout.device] != device for layout, _ in alone.inputs):
            return False
        with torch.no_grad():
            _fuse(_function(alone, device)).plan(*(_tensor(layout, device, None) for layout, _ in alone.inputs))
    except _REFUSALS:
        return False
    return True


def _function(chain: OperatorChain, device: str) -> Callable[..., tuple[Any, ...]]:
    import torch

    def bound(step: ChainStep) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        operator = torch_tracing.overload_named(step.name, step.overload)
        positional, named = [], {}
        for parameter, value in zip(torch_tracing.schema_of(operator).arguments, step.arguments, strict=True):
            kind = str(parameter.real_type).removeprefix("Optional[").removesuffix("]")
            if kind in _ENUMS and value is not None:
                value = getattr(torch, _ENUMS[kind][value])
            elif type(value) is OnDevice:
                value = torch.empty(0, device=_DEVICES[value.kind]).device
            if not parameter.kwarg_only:
                positional.append(value)
            elif value is not None:
                named[parameter.name] = value
        return operator, tuple(positional), named

    steps, outputs = [bound(step) for step in chain.steps], chain.outputs

    def chain_from_a_trace(*inputs: Any) -> tuple[Any, ...]:
        values = list(inputs)

        def filled(tree: Any) -> Any:
            found = substituted(tree, lambda x: values[x.value] if type(x) is Use else x)
            return list(found) if type(found) is tuple else found

        for operator, positional, named in steps:
            result = operator(*map(filled, positional), **{name: filled(value) for name, value in named.items()})
            values += result if isinstance(result, tuple | list) else [result]
        return tuple(values[number] for number in outputs)

    return chain_from_a_trace


def _tensor(layout: TensorLayout, device: str, names: str | None) -> Any:
    """With the `names` of the operators that will read it, it holds random values that those accept."""
    import torch

    dtype = getattr(torch, dtype_name(layout.dtype))
    offset = layout.offset % 16  # enough to keep its alignment
    size = (
        offset
        + 1
        + sum(max(extent - 1, 0) * stride for extent, stride in zip(layout.shape, layout.strides, strict=True))
    )
    if names is None:
        values = torch.empty(size, dtype=dtype, device=device)
    elif not dtype.is_floating_point:
        low, high = (0, 2) if dtype == torch.bool else (0, 1) if _INDEXES.search(names) else (1, 8)
        values = torch.randint(low, high, (size,), device=device)
    else:
        # With magnitudes that are alike, eager's rounding of 16-bit terms stays small beside the mean of their sums.
        values = 0.5 + 0.5 * torch.rand(size, device=device)
        if not _NEEDS_POSITIVE.search(names):
            values *= 2 * torch.randint(2, (size,), device=device) - 1
    return values.to(dtype).as_strided(layout.shape, layout.strides, offset)


def _with_backward(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """Its first `count` arguments are the chain's, and the rest are the gradients of the results that have one."""
    import torch

    def both_passes(*args: Any) -> Any:
        results = function(*args[:count])
        wanted = [x for x in args[:count] if x.requires_grad]
        gradients = torch.autograd.grad(
            [x for x in results if x.requires_grad], wanted, args[count:], allow_unused=True
        )
        return [x.detach() for x in (*results, *gradients) if x is not None]

    return both_passes


def _timed_us(chain: OperatorChain, device: str) -> tuple[float, float]:
    """One run of the chain as it is, and one of it fused."""
    import torch

    eager, names = _function(chain, device), " ".join(step.name for step in chain.steps)
    entries = {"eager": eager, "fused": _fuse(eager)}
    args = [_tensor(layout, device, names).requires_grad_(has_gradient) for layout, has_gradient in chain.inputs]
    if any(x.requires_grad for x in args):
        entries = {name: _with_backward(function, len(args)) for name, function in entries.items()}
        args += [0.5 + 0.5 * torch.rand_like(x) for x in eager(*args) if x.requires_grad]
    compared = compare(entries, args, check=close())
    if compared["fused"].verdict == "wrong":
        raise TraceError(f"Fused, they give another result: {compared['fused'].difference}")
    return compared["eager"].median_us, compared["fused"].median_us


def _tried(candidate: ChainCandidate, device: str) -> Fusion:
    import torch

    count, total_us, saved_us = 0, 0.0, 0.0
    # The program's own random numbers, and the mode that it is in, must neither change nor matter.
    forked = torch.random.fork_rng([torch.cuda.current_device()] if device == "cuda" else [])
    with forked, torch.inference_mode(False), torch.enable_grad(), torch.autocast(device, enabled=False):
        torch.default_generator.manual_seed(0)
        for repeats in candidate.repeats[:MAX_SHAPES]:
            eager_us, fused_us = _timed_us(repeats.chain, device)
            count, total_us = count + repeats.count, total_us + repeats.total_ns / 1e3
            # In the program its inputs may have been in the cache, so it is not credited with more time than it took.
            saved_us += (1 - fused_us / max(eager_us, 1e-3)) * min(repeats.count * eager_us, repeats.total_ns / 1e3)
    first, lines = candidate.places[0], tuple(map(str, candidate.places))
    return Fusion(first.file, first.line, first.text, lines, candidate.ops, count, total_us, total_us - saved_us)
