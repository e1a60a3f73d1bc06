"""Every trace in these tests has its tensor IR and its steps verified."""

import math

import pytest
import torch

from kgauge.fusion.ir import overlap
from kgauge.fusion.ir.graph import is_narrow
from kgauge.fusion.ir.operators import OPERATORS
from kgauge.fusion.ir.reductions import COMBINERS
from kgauge.fusion.ir.tensors import ELEMENTWISE, span
from kgauge.fusion.launch import binding
from kgauge.fusion.schedule.steps import NO_SLOT, CallStep, make_steps
from kgauge.runtime import observer


def verify_graph(graph, roots):
    def lies_within(ref):
        node, reach = graph.nodes[ref.node], span(*ref[1:])
        places = span(node.shape, node.strides)
        return not reach or (places.start <= reach.start and reach.stop <= places.stop)

    assert all(map(lies_within, roots))
    for index in graph.needed_by(roots):
        node = graph.nodes[index]
        assert all(ref.node < index for ref in node.args), node
        assert node.op == "gather" or all(map(lies_within, node.args)), node
        if node.op in ELEMENTWISE:
            assert {ref.shape for ref in node.args} == {node.shape}, node
            assert len(node.args) == (OPERATORS[node.op].arity if node.op in OPERATORS else 1), node
            assert len(span(node.shape, node.strides)) == math.prod(node.shape), node
        if node.op == "reduce":
            (terms,) = node.args
            assert terms.shape[: len(node.shape)] == node.shape and graph.dtype(terms) == node.dtype, node
            assert node.value in COMBINERS and not is_narrow(node.dtype), node
        if node.op == "assemble":
            assert len(node.value) == len(node.args), node
            assert {graph.dtype(ref) for ref in node.args} <= {node.dtype}, node


def verify_steps(made, targets, arguments):
    """Nothing but an argument is read before it is written, and no temporary is overrun."""
    written = set(range(arguments)) | {NO_SLOT}
    for step in made.steps:
        writes = [place for _, place in step.results] if isinstance(step, CallStep) else step.writes
        assert {read.slot for read in step.reads if read.view.size} <= written
        written |= {write.slot for write in writes}
        for slot, view in (*step.reads, *writes):
            if slot in made.temporaries and view.size:
                (low, high), (dtype, count) = view.byte_range(), made.temporaries[slot]
                assert low >= 0 and high <= count * dtype.itemsize
        for _, view in writes:  # a total is written once for all its terms
            shape = [
                n if stride or not getattr(step, "nesting", [0])[0] else 1
                for n, stride in zip(view.shape, view.strides, strict=True)
            ]
            assert not overlap.may_overlap_itself(view._replace(shape=tuple(shape)))
    assert {target.slot for target in targets if math.prod(target.value.shape)} <= written


@pytest.fixture(autouse=True)
def verified(monkeypatch):
    def checked(graph, targets, addresses, *more):
        verify_graph(graph, [target.value for target in targets])
        made = make_steps(graph, targets, addresses, *more)
        verify_steps(made, targets, len(addresses))
        return made

    monkeypatch.setattr(binding, "make_steps", checked)


@pytest.fixture
def fresh_dynamo():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture
def launches(monkeypatch):
    """The names of the fused kernels that are launched."""

    class Names(list):
        def launch(self, launch):
            self.append(launch.program.name)
            launch.run()

    monkeypatch.setattr(observer, "current", Names())
    return observer.current
