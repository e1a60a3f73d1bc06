"""Finds the pointwise chains in a graph that Dynamo captured."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from kgauge.compat import torch as compat
from kgauge.errors import KgaugeError
from kgauge.fusion.frontends.recording import CallArguments, record
from kgauge.fusion.launch.torch import FRONTEND
from kgauge.runtime.arrays.torch import from_torch_dtype
from kgauge.runtime.arrays.view import ArrayView, contiguous_strides
from kgauge.runtime.device import HOST

_MAX_CHAIN = 64
# A chain is computed where its result is first needed, so it moves past other operations. It may only move past these,
# which are known to change neither a tensor nor a mode such as autocast.
_HARMLESS_NAMES = """
    linear matmul mm bmm addmm conv1d conv2d cat stack mean sum amax softmax log_softmax layer_norm rms_norm getitem
    view reshape transpose permute t unsqueeze squeeze expand flatten chunk split narrow size contiguous to
    scaled_dot_product_attention
"""
_HARMLESS = frozenset(_HARMLESS_NAMES.split())


def operation_name(node: Any) -> str:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return str(name).removeprefix("special_")


def find_chains(nodes: Sequence[Any]) -> Iterator[list[Any]]:
    """The same nodes in an order that is safe to run, in steps. A step of several nodes is a chain."""
    position = {node: k for k, node in enumerate(nodes)}
    pending: dict[Any, list[Any]] = {}  # each member of a chain that can still grow, and that chain

    def close(members: Sequence[Any]) -> Iterator[list[Any]]:
        for member in members:
            if chain := pending.get(member):
                for node in chain:
                    del pending[node]
                yield chain

    for node in nodes:
        producers = [x for x in node.all_input_nodes if x in pending]
        if _is_pointwise(node) and all(x in pending and len(x.users) == 1 for x in _aliased_inputs(node)):
            # A smaller producer would be recomputed for each element, and its gradient summed afterwards.
            yield from close([x for x in producers if _shape(x) != _shape(node) or len(pending[x]) >= _MAX_CHAIN])
            chain = sorted(
                {node, *(member for x in producers for member in pending.get(x, ()))}, key=position.__getitem__
            )
            pending.update(dict.fromkeys(chain, chain))
        else:
            harmless = _is_torchs(node) and operation_name(node) in _HARMLESS and "out" not in node.kwargs
            yield from close(producers if harmless else list(pending))
            yield [node]


def _is_torchs(node: Any) -> bool:
    package = str(getattr(node.target, "__module__", "")).partition(".")[0]
    return bool(node.op == "call_method" or (node.op == "call_function" and package in ("torch", "_operator")))


def _shape(node: Any) -> str:
    return str(node.meta["example_value"].shape)  # as text, since comparing symbolic sizes would add guards


def _aliased_inputs(node: Any) -> list[Any]:
    """As for a cast to the same dtype. Only inside a chain can nobody tell a copy from the tensor itself."""
    examples = {x: x.meta.get("example_value") for x in node.all_input_nodes}
    result = node.meta["example_value"]
    return [
        x for x, example in examples.items() if isinstance(example, torch.Tensor) and compat.is_alias(example, result)
    ]


def _is_pointwise(node: Any) -> bool:
    """Whether `fuse` takes this one operation, tried on stand-ins of its operands' ranks and dtypes."""
    result, name = node.meta.get("example_value"), operation_name(node)
    if not _is_torchs(node) or not isinstance(result, torch.Tensor) or name in _HARMLESS - {"to", "contiguous"}:
        return False
    examples = [x.meta.get("example_value") for x in node.all_input_nodes]
    tensors = [x for x in (result, *examples) if isinstance(x, torch.Tensor)]
    if any(type(x).__name__ != "FakeTensor" or x.layout != torch.strided or x.device != result.device for x in tensors):
        return False
    if result.device.type not in ("cpu", "cuda") or len(tensors) < 2:
        return False
    device = HOST if result.device.type == "cpu" else result.device.index
    views = [
        ArrayView(0, (1,) * x.ndim, contiguous_strides((1,) * x.ndim), from_torch_dtype(x.dtype), device)
        if isinstance(x, torch.Tensor)
        else None
        for x in examples
    ]
    values = [
        torch.empty(0) if view else 1.0 if isinstance(x, float | torch.SymFloat) else 1
        for x, view in zip(examples, views, strict=True)
    ]

    def operation(*stand_ins: Any) -> Any:
        given = dict(zip(node.all_input_nodes, stand_ins, strict=True))
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), given.__getitem__)
        return getattr(args[0], name)(*args[1:], **kwargs) if node.op == "call_method" else node.target(*args, **kwargs)

    try:
        traced = record(operation, FRONTEND, device, CallArguments(values, views), constants_vary=False)
    except KgaugeError:
        return False
    return not (traced.writes or traced.draws or traced.uses_shapes)
