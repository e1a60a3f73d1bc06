"""AOTAutograd turns a write to an input into a new tensor, which it copies back at the graph's end."""

from typing import Any

import torch

aten = torch.ops.aten
_IN_PLACE = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.scatter.src: aten.scatter_.src,
}


def copies_back(graph: Any) -> list[Any]:
    """Those whose result nothing reads, so that they can all be made at once."""
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return [node for node in copies if node.args[0].op == "placeholder" and not node.users]


def written_inputs(graph: Any) -> list[int]:
    written = {node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}
    return [k for k, node in enumerate(graph.find_nodes(op="placeholder")) if node in written]


def write_in_place(graph: Any) -> None:
    """A step then writes one token into a KV cache, and does not copy the whole cache twice."""
    for copy in copies_back(graph):
        target, value = copy.args[:2]
        is_update = value.target in _IN_PLACE and value.args[0] is target and target not in value.args[1:]
        returned = any(user.op == "output" for user in value.users)
        if is_update and not returned and set(target.users) == {value, copy}:
            value.target = _IN_PLACE[value.target]
            graph.erase_node(copy)
