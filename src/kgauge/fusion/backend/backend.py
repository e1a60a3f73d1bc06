"""The `torch.compile` backend "kgauge": it fuses a model's pointwise chains and leaves the rest to torch."""

import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from kgauge.errors import FuseError, InputError
from kgauge.fusion.backend.chains import find_chains, operation_name
from kgauge.fusion.fuse import fuse

_log = logging.getLogger("kgauge")


def torch_backend(
    module: Any, example_inputs: Sequence[Any], *, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="kgauge")` calls. `options` go to `fuse`. Each chain is logged at INFO."""
    graph = fx.Graph()
    moved: dict[Any, Any] = {}
    for step in find_chains(list(module.graph.nodes)):
        if len(step) == 1:
            moved[step[0]] = graph.node_copy(step[0], moved.__getitem__)
            continue
        members = set(step)
        inputs = list(dict.fromkeys(x for node in step for x in node.all_input_nodes if x not in members))
        outputs = [node for node in step if not members.issuperset(node.users)] or step[-1:]
        _log.info("Fusing %s on %s", ", ".join(map(operation_name, step)), list(step[-1].meta["example_value"].shape))
        call = graph.call_function(_fused_chain(step, inputs, outputs, options or {}), tuple(moved[x] for x in inputs))
        for k, node in enumerate(outputs):
            moved[node] = graph.call_function(operator.getitem, (call, k))
    return fx.GraphModule(module, graph).forward  # type: ignore[no-any-return]


def _fused_chain(
    nodes: list[Any], inputs: list[Any], outputs: list[Any], options: dict[str, Any]
) -> Callable[..., Any]:
    graph = fx.Graph()
    moved = {x: graph.placeholder(f"x{k}") for k, x in enumerate(inputs)}
    for node in nodes:
        moved[node] = graph.node_copy(node, moved.__getitem__)
    graph.output(tuple(moved[node] for node in outputs))
    eager = fx.GraphModule(torch.nn.Module(), graph).forward

    def chain(*args: Any) -> Any:
        return eager(*args)

    chain.__name__ = "_".join(map(operation_name, nodes[:6]))
    fused, refused = fuse(chain, **options), False

    def run_chain(*args: Any) -> Any:
        nonlocal refused
        if not refused:
            try:
                return fused(*args)
            except (FuseError, InputError) as error:  # past a limit that single operations do not show
                refused = True
                _log.warning("Leaving %s to torch. %s", chain.__name__, error)
        return eager(*args)

    return run_chain
