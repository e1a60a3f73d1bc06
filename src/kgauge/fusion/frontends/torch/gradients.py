"""The backward pass of a traced function, which is torch's own autograd run over the stand-ins."""

import dataclasses
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from kgauge.compat import torch as compat
from kgauge.errors import KgaugeError
from kgauge.fusion.frontends.frontend import Refusal, Spec
from kgauge.fusion.frontends.recording import Recording, Result, explained
from kgauge.fusion.frontends.torch.stand_in import TracedTensor
from kgauge.fusion.ir.tensors import Ref, TensorGraph


class Backward(NamedTuple):
    """Its arguments are the forward call's, the seed or None, the results' gradients, and then the kept totals."""

    recording: Recording
    computed: Sequence[int]  # the arguments whose gradients are the recording's results
    passed: dict[int, int]  # those whose gradient is one of its own arguments, unchanged


class TracedGradients:
    """It recomputes what it needs from the arguments. Only totals are kept, which are small and cost a pass to find."""

    def __init__(self, trace: Any, outputs: Sequence[Any], varying: Sequence[bool]) -> None:
        self._trace, self._outputs, self.varying = trace, outputs, varying
        self._held = [(storage, storage.node) for storage in trace.storages]
        self._lock, self._found = threading.Lock(), dict[Any, Backward]()
        self.read: list[int] = []  # the arguments that must be saved
        self.kept: list[Result] = []  # what the forward pass must give beside its results
        forward = trace.graph.needed_by([trace.read(x._traced) for x in outputs])
        try:
            usual = self.backward([x._traced._spec.dense() for x in outputs])
        except KgaugeError:  # as in eager, only a backward pass that is really run fails
            self.read = list(range(trace.arguments + 1))
        else:
            roots = [result.value for result in usual.recording.results]
            for index in _totals_read(trace.graph, forward, roots):
                flat = Spec(trace.graph.nodes[index].dtype, (math.prod(trace.graph.nodes[index].shape),), (1,))
                self.kept.append(Result(Ref(index, *flat[1:]), flat))
            self.read = sorted(
                k for k in self.with_kept(usual.recording).graph.arguments_read(roots) if k <= trace.arguments
            )

    def with_kept(self, backward: Recording) -> Recording:
        """It reads the kept totals instead of computing them again."""
        graph, first = backward.graph, self._trace.arguments + 1 + len(self._outputs)
        inputs = {
            ref.node: graph.nodes[ref.node]._replace(op="input", args=(), value=position)
            for position, (ref, _) in enumerate(self.kept, first)
        }
        return dataclasses.replace(backward, graph=graph.replaced(inputs)) if inputs else backward

    def backward(self, given: Sequence[Spec | None]) -> Backward:
        """For the results' gradients in these layouts. None stands for one that is not there."""
        key = tuple(spec if varies else None for spec, varies in zip(given, self.varying, strict=True))
        with self._lock, explained():
            if key not in self._found:
                self._found[key] = self._record(key)
            return self._found[key]

    def _record(self, given: Sequence[Spec | None]) -> Backward:
        trace, first = self._trace, self._trace.arguments + 1
        for storage, node in self._held:  # an earlier backward pass may have written to them
            storage.node = node
        trace.in_backward, trace.log = True, trace.log if not self._found else []
        with trace.running():
            seeds = {
                k: TracedTensor(trace.input(first + k, spec), self._outputs[k].device)
                for k, spec in enumerate(given)
                if spec
            }
            roots, leaves = [self._outputs[k] for k in seeds], list(trace.leaves.values())
            found = (
                trace.call(compat.gradients_of, roots, leaves, list(seeds.values())) if seeds else [None] * len(leaves)
            )
        if any(storage.argument is not None and storage.node != node for storage, node in self._held):
            raise Refusal("a backward pass that changes an argument", "Leave that out of it.")
        results, computed, passed = [], [], {}
        for (position, leaf), gradient in zip(trace.leaves.items(), found, strict=True):
            if gradient is None:
                continue
            value = trace.read(gradient._traced)
            trace.note("gradient", (position, gradient._traced))
            node = trace.graph.nodes[value.node]
            if node.op == "input" and node.value >= first and value[1:] == (node.shape, node.strides, 0):
                passed[position] = node.value
            else:
                results.append(Result(value, leaf._traced._spec.dense()))
                computed.append(position)
        return Backward(Recording(trace.graph, trace.scalars, results), computed, passed)


def _totals_read(graph: TensorGraph, forward: Sequence[int], roots: Sequence[Ref]) -> list[int]:
    """Those of the forward pass that `roots` need."""
    small = graph.totals(forward)
    cut = graph.replaced({index: graph.nodes[index]._replace(args=()) for index in small})
    return sorted(small.intersection(cut.needed_by(roots)))
