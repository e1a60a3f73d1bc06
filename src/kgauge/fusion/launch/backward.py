"""Plans a binding's backward pass: one fused kernel, and how its results make up each argument's gradient."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence, Set
from typing import NamedTuple

from kgauge.fusion.frontends.frontend import Spec
from kgauge.fusion.frontends.recording import Recording, Result
from kgauge.fusion.frontends.tracing import Leaf
from kgauge.fusion.ir import overlap, views
from kgauge.fusion.ir.derivative import differentiate, varying_nodes
from kgauge.fusion.ir.graph import GraphBuilder, Node
from kgauge.fusion.ir.views import View
from kgauge.fusion.launch.binding import Binding
from kgauge.runtime.arrays.view import ArrayView


class Part(NamedTuple):
    """One result of the backward kernel: the gradient with respect to one view of one argument."""

    argument: int
    view: View  # of the argument, over the whole space that the kernel runs in
    spec: Spec  # of the result


class Derivative(NamedTuple):
    recording: Recording  # its arguments are the forward call's, then the results' gradients
    parts: Sequence[Part]
    reached: Set[int]  # the arguments that have a gradient, if only a zero one


def varying_results(recording: Recording, wanted: Set[int]) -> list[bool]:
    """For each result, whether it depends on the `wanted` arguments in a way that has a gradient."""
    varying = _varying(recording, wanted)
    return [result.node in varying for result in recording.results]


def derive(forward: Binding, wanted: Set[int], given: Sequence[bool]) -> Derivative:
    """`given` says which results have a gradient."""
    old = forward.recording
    builder, leaves, varying = GraphBuilder(old.builder.nodes), list(old.leaves), _varying(old, wanted)
    seeds: dict[views.Shape, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    specs: dict[views.Shape, Spec] = {}
    for k, (node, spec) in enumerate(old.results):
        if given[k]:
            seeds[spec.shape][node].append(builder.add(Node("input", spec.dtype, value=len(leaves))))
            leaves.append(Leaf(len(forward.arguments) + k, views.whole(spec.shape)))
            specs.setdefault(spec.shape, spec)
    results, parts, reached = [], [], set()
    for shape, group in seeds.items():
        for index, gradient in differentiate(builder, group, varying, forward.frontend.cast_rule).items():
            argument, view = _leaf_of(old, index)
            reached.add(argument)
            if gradient is not None:
                spec = specs[shape]._replace(dtype=builder.nodes[index].dtype)
                results.append(Result(gradient, spec))
                parts.append(Part(argument, view.then(views.broadcast(view.shape, shape)), spec))
    return Derivative(
        dataclasses.replace(old, builder=builder, leaves=leaves, results=results, rebuild=list), parts, reached
    )


def arguments_read(recording: Recording) -> set[int]:
    needed = recording.builder.needed_by([result.node for result in recording.results])
    return {_leaf_of(recording, index).argument for index in needed if recording.builder.nodes[index].op == "input"}


def direct_targets(parts: Sequence[Part], gradient: Spec) -> list[ArrayView] | None:
    """Where the kernel can write these parts of one gradient, as offsets into it. None if some must be summed."""
    size = gradient.dtype.itemsize
    targets = [
        ArrayView(view.offset(gradient.strides) * size, view.shape, view.strides(gradient.strides), gradient.dtype, 0)
        for _, view, _ in parts
    ]
    if any(map(overlap.may_overlap_itself, targets)) or any(
        overlap.may_overlap(*pair) for pair in itertools.combinations(targets, 2)
    ):
        return None
    return targets


def covers(parts: Sequence[Part], gradient: Spec) -> bool:
    """Whether parts that do not overlap leave no element unwritten."""
    return sum(math.prod(part.view.shape) for part in parts) == math.prod(gradient.shape)


def _leaf_of(recording: Recording, index: int) -> Leaf:
    number = recording.builder.nodes[index].value
    assert isinstance(number, int)
    return recording.leaves[number]


def _varying(recording: Recording, wanted: Set[int]) -> set[int]:
    nodes = enumerate(recording.builder.nodes)
    inputs = {index for index, node in nodes if node.op == "input" and _leaf_of(recording, index).argument in wanted}
    return varying_nodes(recording.builder, inputs)
