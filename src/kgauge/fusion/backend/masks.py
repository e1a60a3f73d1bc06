"""Drops attention masks that say nothing, or only what `is_causal` does. The fastest attention kernels take none.

Under torch.compile, transformers builds such masks from positions, since it cannot look at their values.
"""

import functools
import logging
from typing import Any

import torch
import torch.nn.functional as F

from kgauge.compat import torch as torch_compat
from kgauge.compat import torch_compile as compat

_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
_log = logging.getLogger("kgauge")


class _Varies(Exception):
    pass


class _OnlyRepeatable(torch_compat.dispatch_mode()):  # type: ignore[misc]
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.name():
            raise _Varies
        return op(*args, **kwargs or {})


def drop_plain_masks(module: Any) -> None:
    """In a graph of Dynamo's, since torch picks the attention kernel before there are ATen operators."""
    causality = functools.cache(_causality)
    for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        given = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        mask, result = given.pop("attn_mask", None), _example(node)
        if mask is None or given.get("is_causal") or not all(map(_is_static, (node, given["key"]))):
            continue
        if (is_causal := causality(mask, result.shape[-2], _example(given["key"]).shape[-2])) is not None:
            node.target, node.args, node.kwargs = _attention, (result.stride(),), given | {"is_causal": is_causal}
            _log.info("Dropped an attention mask that %s", "is causal" if is_causal else "hides nothing")
    module.recompile()


def _attention(strides: tuple[int, ...], **arguments: Any) -> Any:
    """Another kernel may give another layout, but the rest of the graph was traced for this one."""
    y = F.scaled_dot_product_attention(**arguments)
    is_alike = all(n == 1 or old == new for n, old, new in zip(y.shape, strides, y.stride(), strict=True))
    return y if is_alike else y.new_empty_strided(y.shape, strides).copy_(y)


def _example(node: Any) -> Any:
    return node.meta.get("example_value")


def _is_static(node: Any) -> bool:
    return isinstance(x := _example(node), torch.Tensor) and all(type(n) is int for n in (*x.shape, *x.stride()))


def _causality(mask: Any, queries: int, keys: int) -> bool | None:
    """None for a mask that is needed, or may be."""
    if _example(mask).dtype != torch.bool or (value := _constant_value(mask)) is None:
        return None
    if value.all():
        return False
    return (queries == keys and bool((value == value.new_ones(queries, keys).tril()).all())) or None


def _constant_value(node: Any) -> Any:
    """If it comes from numbers alone, and nothing on the way to it is ever written."""
    sources = {node}
    for each in reversed(node.graph.nodes):
        sources.update(each.all_input_nodes if each in sources else ())
    if not all(_is_static(x) and _is_torchs(x) for x in sources) or compat.may_be_written(sources):
        return None
    values: dict[Any, Any] = {}
    try:
        with torch_compat.undisturbed(), _OnlyRepeatable():
            for each in sorted(sources):
                args, kwargs = torch.fx.map_arg((each.args, each.kwargs), values.__getitem__)
                function = getattr(torch.Tensor, each.target) if each.op == "call_method" else each.target
                values[each] = function(*args, **kwargs)
    except _Varies:
        return None
    is_as_traced = all(value.dtype == _example(each).dtype for each, value in values.items())  # despite any autocast
    return values[node] if is_as_traced else None


def _is_torchs(node: Any) -> bool:
    package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    return node.op == "call_method" or (node.op == "call_function" and package in ("torch", "_operator"))
