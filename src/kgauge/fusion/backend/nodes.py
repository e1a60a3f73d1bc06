"""What a node of AOTAutograd's graphs is: a view, an operator that the compiler takes, or work for torch."""

import math
import operator
import re
from collections.abc import Iterator
from typing import Any

import torch

from kgauge.compat import torch_compile as compat
from kgauge.fusion.frontends.torch.tracer import KNOWN, describe
from kgauge.fusion.ir.graph import Line
from kgauge.fusion.ir.tensors import span
from kgauge.runtime.arrays.nested import leaves
from kgauge.runtime.arrays.torch import from_torch_dtype
from kgauge.timeline.analysis.sites import is_programs

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_NOT_PLAIN_VIEWS = {"as_strided", "_neg_view", "_conj", "view_as_real", "view_as_complex", "lift_fresh"}
_ALLOCATIONS = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}


def value_of(node: Any) -> Any:
    """A fake tensor, a size, or several."""
    return node.meta.get("val")


def tensors_of(node: Any) -> list[Any]:
    return [x for _, x in leaves(value_of(node)) if isinstance(x, torch.Tensor)]


def name_of(node: Any) -> str:
    return describe(node.target).name if compat.is_operator(node.target) else getattr(node.target, "__name__", "")


def line_of(node: Any) -> Line | None:
    """The model's. A backward operator has that of its forward one."""
    frames = [(file, int(line)) for file, line in _FRAME.findall(node.stack_trace or "")]
    return next((frame for frame in reversed(frames) if is_programs(frame[0])), frames[-1] if frames else None)


def count_of(node: Any) -> int:
    """The elements of its largest tensor, in the call being compiled."""
    return max((math.prod(compat.hint_of(n) or 0 for n in x.shape) for x in tensors_of(node)), default=0)


def is_static(node: Any) -> bool:
    sizes = (
        n for x in tensors_of(node) if x.layout == torch.strided for n in (*x.shape, *x.stride(), x.storage_offset())
    )
    return bool(tensors_of(node)) and all(type(n) is int for n in sizes)


def is_view(node: Any) -> bool:
    """Of its first argument, by strides and an offset alone."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    if not compat.is_operator(node.target) or not (about := describe(node.target)).is_view or about.in_place:
        return False
    tensors = [*tensors_of(node.args[0]), *tensors_of(node)]
    return about.name not in _NOT_PLAIN_VIEWS and len({x.dtype for x in tensors}) == 1 and all(map(_is_plain, tensors))


def is_write(node: Any) -> bool:
    """Whether it changes its first argument."""
    return (
        compat.is_operator(node.target) and describe(node.target).in_place and isinstance(node.args[0], torch.fx.Node)
    )


def base_of(node: Any) -> Any:
    while is_view(node):
        node = node.args[0]
    return node


def sources_of(node: Any) -> Iterator[Any]:
    """What it reads, through any views."""
    for source in node.all_input_nodes:
        yield from sources_of(source) if is_view(source) else [source]


def _is_plain(x: Any) -> bool:
    return bool(x.layout == torch.strided and not x.is_neg() and from_torch_dtype(x.dtype).kind != "o")


def _is_dense(x: Any) -> bool:
    shape, strides = ([compat.hint_of(n) or 0 for n in sizes] for sizes in (x.shape, x.stride()))
    return len(span(tuple(shape), tuple(strides))) == math.prod(shape)


def objection_to(node: Any, device: Any) -> str | None:
    """Why torch must run it. It is asked about no view."""
    if node.target is operator.getitem:
        return objection_to(node.args[0], device)
    if not compat.is_operator(node.target) or (about := describe(node.target)).name not in KNOWN:
        return "it is not an operator that fuse knows"
    if about.in_place or about.outs or about.is_view or about.name in _ALLOCATIONS:
        return "it changes or only allocates memory"
    if torch.Tag.nondeterministic_seeded in node.target.tags and about.name != "native_dropout":
        return "it draws from torch's generator"
    results, operands = tensors_of(node), [x for source in sources_of(node) for x in tensors_of(source)]
    if not results or any(x.device != device for x in (*results, *(x for x in operands if x.ndim or not x.is_cpu))):
        return f"it does not work on {device} alone"
    if not all(map(_is_plain, (*results, *operands))):
        return "fuse does not take its dtype or its layout"
    if any(compat.hint_of(n) is None for x in (*results, *operands) for n in x.shape):
        return "a size depends on the data"
    return None if all(map(_is_dense, results)) else "its result has gaps"


def added(replaced: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    """A node with the line of the one that it helps to replace."""
    node = replaced.graph.call_function(target, args, kwargs)
    with tensors_of(replaced)[0].fake_mode:
        node.meta["val"] = target(*torch.fx.map_arg(args, value_of), **kwargs)
    node.stack_trace = replaced.stack_trace
    return node
