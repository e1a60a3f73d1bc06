"""Lowers an array of the tensor IR to pieces: boxes in which every read and write has plain strides."""

import collections
import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kgauge.errors import FuseError
from kgauge.fusion.ir.affine import Affine, Remap, Split, relaid, squeezed, within
from kgauge.fusion.ir.graph import GraphBuilder, Node, constant_value
from kgauge.fusion.ir.operators import OPERATORS
from kgauge.fusion.ir.tensors import ELEMENTWISE, IndexRule, Ref, TensorGraph, TensorNode
from kgauge.fusion.ir.views import Shape
from kgauge.fusion.schedule import matching
from kgauge.fusion.schedule.agreement import Agreement
from kgauge.fusion.schedule.matching import Match, Reduced
from kgauge.runtime.dtypes import DType

_MAX_NODES = 80_000
_WORTH_A_LAUNCH, _MANY_REPEATS = 1 << 20, 16
_REDUCING = ("reduce", "partials")
_ALWAYS_LOADED = ("input", "iota", "random", "call", "partials")


class Load(NamedTuple):
    """The value of a scalar graph's "input" node."""

    node: int  # of the tensor graph
    dtype: DType
    place: Affine
    gathers: tuple[tuple["Load", IndexRule], ...] = ()

    def remapped(self, remap: Remap) -> "Load":
        gathers = tuple((index.remapped(remap), rule) for index, rule in self.gathers)
        return Load(self.node, self.dtype, remap.of(self.place), gathers)

    def with_indexes(self) -> Iterator["Load"]:
        yield self
        yield from (index for index, _ in self.gathers)


class Write(NamedTuple):
    slot: int  # which array
    dtype: DType
    place: Affine
    value: int  # in the piece's builder


class Piece(NamedTuple):
    box: Shape
    builder: GraphBuilder
    writes: tuple[Write, ...]
    is_part: bool = False  # whether it is less than a whole array

    def loads(self) -> list[Load]:
        return self.builder.sources([write.value for write in self.writes], "input")

    def reductions(self) -> list[Reduced]:
        return self.builder.sources([write.value for write in self.writes], "reduce")


class MustStore(Exception):
    """This node cannot be computed where it is read, so it must be in memory first."""

    def __init__(self, node: int) -> None:
        self.node = node


class _Extend(Exception):
    """The box needs these further axes, for a reduction to run along."""

    def __init__(self, node: int, extents: Shape) -> None:
        self.node, self.extents = node, extents


class _Job(NamedTuple):
    box: Shape
    source: Affine
    target: Affine
    extender: int | None = None  # the reduction that the box was given further axes for
    seam: int | None = None  # the node that has cut those axes


_Wanted = tuple[int, Affine]
_Stack = list[tuple[_Wanted, Sequence[_Wanted] | None]]  # with its operands, each that waits for them


def _is_picked_often(job: _Job, gather: Sequence[_Wanted]) -> bool:
    """Whether a gather picks each element by itself, and many times over, as for an attention mask's columns."""
    if job.extender is not None or math.prod(job.box) < _WORTH_A_LAUNCH:
        return False
    fastest = min(range(len(job.box)), key=lambda axis: abs(job.target.strides[axis]))
    repeats = math.prod(n for axis, n in enumerate(job.box) if not any(at.strides[axis] for _, at in gather))
    return repeats >= _MANY_REPEATS and any(at.strides[fastest] for _, at in gather[1:])


class Lowering:
    """Pieces of the same extents share a builder, and so their common subexpressions."""

    def __init__(self, graph: TensorGraph, regions: int, agreement: Agreement) -> None:
        self._graph, self._max_pieces, self._agreement = graph, 16 + 2 * regions, agreement
        self.stored: set[int] = set()
        self.completing: dict[int, TensorNode] = {}  # for a reduction that is split: the one over its shares
        self._builders: dict[Shape, GraphBuilder] = collections.defaultdict(GraphBuilder)
        self._known: dict[Shape, dict[_Wanted, int]] = collections.defaultdict(dict)
        self._matches: dict[int, Match] = {}  # how a reduction last lay in a box

    def store(self, index: int) -> None:
        self.stored.add(index)
        self._known.clear()

    @contextlib.contextmanager
    def without(self, stored: set[int]) -> Iterator[None]:
        """For a while, these are computed where they are read."""
        self.stored -= stored
        self._known.clear()
        try:
            yield
        finally:
            self.stored |= stored
            self._known.clear()

    def pieces(self, ref: Ref, slot: int, target: Affine, computing: int | None = None) -> list[Piece]:
        """Those that write `ref` to `target`. The stored node `computing` is not read. It may raise `MustStore`."""
        first = squeezed(ref.shape)
        pending, found = [_Job(first.box, first.of(Affine(ref.offset, ref.strides)), first.of(target))], list[Piece]()
        for _ in range(8 * self._max_pieces):
            box, source, place, extender, seam = job = pending.pop()
            try:
                value = self._value(job, ref.node, computing)
            except _Extend as more:
                source, place = (Affine(x.offset, (*x.strides, *[0] * len(more.extents))) for x in (source, place))
                pending.append(_Job((*box, *more.extents), source, place, more.node))
            except Split as split:
                parts = split.parts
                if parts[1:] and not place.strides[parts[1].start[0]]:  # each would have to give the whole total
                    parts, seam = parts[:1], self._splitter
                pending += [_Job(x.box, x.of(source), x.of(place), extender, seam) for x in reversed(parts)]
                if len(pending) + len(found) > self._max_pieces:
                    break
            else:
                write = Write(slot, self._graph.dtype(ref), place, value)
                found.append(Piece(box, self._builders[box], (write,), bool(pending or found)))
                if not pending:
                    return found
        raise MustStore(self._splitter)

    def _value(self, job: _Job, root: int, computing: int | None) -> int:
        """Depth first without recursion, since a chain may be thousands long."""
        builder, known = self._builders[job.box], self._known[job.box]
        stack: _Stack = [((root, job.source), None)]
        if root == computing:
            known.pop((root, job.source), None)
        while stack:
            wanted, operands = stack.pop()
            if wanted in known:
                continue
            index, place = wanted
            node = self.completing.get(index) or self._graph.nodes[index]
            if operands is not None:
                known[wanted] = self._emit(builder, wanted, operands, known)
                continue
            if index != computing and (node.op in _ALWAYS_LOADED or index in self.stored):
                known[wanted] = builder.add(Node("input", node.dtype, value=Load(index, node.dtype, place)))
                continue
            try:
                if node.op in _REDUCING:
                    operands = self._terms(index, node, job, place, stack, computing)
                else:
                    operands = self._operands(node, job.box, place)
            except Split:
                self._splitter = index
                raise
            if node.op == "gather" and _is_picked_often(job, operands):
                raise MustStore(index)
            stack.append((wanted, operands))
            stack += [(operand, None) for operand in reversed(operands) if node.op != "gather"]
        if len(builder.nodes) > _MAX_NODES:
            raise FuseError(f"Cannot fuse views that multiply into over {_MAX_NODES:,} operations. Split the function.")
        return known.pop((root, job.source)) if root == computing else known[root, job.source]

    def _terms(
        self, index: int, node: TensorNode, job: _Job, place: Affine, stack: _Stack, computing: int | None
    ) -> list[_Wanted]:
        """What a reduction combines at each position. It runs along the axes on which its own place stays the same."""
        (arg,), box, runs, first = node.args, job.box, matching.runs_of(node), int(node.op == "partials")
        shape, strides = node.shape[first:], node.strides[first:]
        start = relaid(place, box, shape, strides, arg.strides[: len(shape)]).shifted(arg.offset)
        if matching.length_of(runs) <= matching.MAX_UNROLLED:
            return [(arg.node, start.shifted(offset)) for offset in matching.unrolled(runs).offsets]
        steps = [abs(stride) for stride in job.target.strides]
        free = sorted((a for a in range(len(box)) if not place.strides[a]), key=lambda a: (not steps[a], -steps[a]))
        positions, match = math.prod(box[axis] for axis in free), self._matches.get(index)
        if not free and job.extender is None:  # it lies as it did for its other readers, so that they can be merged
            raise _Extend(index, tuple(n for n, _ in (match.runs if match else runs)))
        if not (match and job.extender is not None and matching.length_of(match.runs) == positions):
            match = matching.matched(runs, positions, steps[free[-1]]) if free else None
        if match is None or (along := matching.laid_onto(match.runs, box, free)) is None:
            raise MustStore(self._obstacle(index, stack, computing, bool(free)) if job.seam is None else job.seam)
        self._matches[index] = match
        return [(arg.node, start.plus(along, 1).shifted(offset)) for offset in match.offsets]

    def _obstacle(self, index: int, stack: _Stack, computing: int | None, is_broadcast: bool) -> int:
        """What to store for a reduction that does not fit the box: as much as is computed for each of its totals."""
        nodes, count = self._graph.nodes, math.prod(self._graph.nodes[index].shape)
        for reader, operands in ((at, operands) for (at, _), operands in reversed(stack) if operands):
            if not is_broadcast and nodes[reader].op in _REDUCING:
                return self._before_widening(operands[0][0])  # totals of totals, such as a mean loss
            if is_broadcast:
                if (
                    reader == computing
                    or nodes[reader].op not in ELEMENTWISE
                    or math.prod(nodes[reader].shape) != count
                ):
                    break
                index = reader
        return index

    def _before_widening(self, index: int) -> int:
        """A 16-bit array is summed as float32. Its other readers can use it only if it is stored as it was."""
        node = self._graph.nodes[index]
        widens = node.op == "cast" and self._graph.dtype(node.args[0]).itemsize < node.dtype.itemsize
        return node.args[0].node if widens else index

    def _operands(self, node: TensorNode, box: Shape, place: Affine) -> list[_Wanted]:
        if node.op != "assemble":
            return [
                (arg.node, relaid(place, box, node.shape, node.strides, arg.strides).shifted(arg.offset))
                for arg in node.args
            ]
        regions = node.value
        for k in reversed(range(len(regions))):
            arg, inside = node.args[k], place.shifted(-regions[k].offset)
            if k == 0 and arg.strides == regions[k].strides and arg.shape == node.shape and not regions[k].offset:
                return [(arg.node, inside.shifted(arg.offset))]
            if (found := within(inside, box, arg.shape, regions[k].strides, arg.strides)) is not None:
                return [(arg.node, found.shifted(arg.offset))]
        return []

    def _emit(
        self, builder: GraphBuilder, wanted: _Wanted, operands: Sequence[_Wanted], known: dict[_Wanted, int]
    ) -> int:
        index, place = wanted
        node, line = self._graph.nodes[index], self._graph.lines[index]
        if node.op == "gather":
            return builder.add(Node("input", node.dtype, value=self._gathered(node, operands)), line)
        args = tuple(known[operand] for operand in operands)
        if node.op in _REDUCING:
            term = functools.reduce(lambda a, b: builder.add(Node(node.value, node.dtype, (a, b)), line), args)
            if len(args) == matching.length_of(matching.runs_of(self.completing.get(index) or node)):
                return term
            mask = Affine(0, tuple(int(not stride) for stride in place.strides))
            reduced = Reduced(
                index, node.value, mask, *((node.shape[0], node.strides[0]) if node.op == "partials" else (0, 0))
            )
            return builder.add(Node("reduce", node.dtype, (term,), reduced), line)
        if node.op in ("copy", "assemble"):  # what nothing has written may hold anything
            return args[0] if args else builder.add(Node("constant", node.dtype, value=constant_value(0, node.dtype)))
        if node.op == "bitcast" and isinstance(load := builder.nodes[args[0]].value, Load):  # which keeps a NaN's bits
            return builder.add(Node("input", node.dtype, value=load._replace(dtype=node.dtype)))
        assert node.op in ELEMENTWISE or node.op in ("scalar", "constant"), node.op
        value = self._agreement.rule_of(index) if node.op in OPERATORS else node.value
        return builder.add(Node(node.op, node.dtype, args, value), line)

    def _gathered(self, node: TensorNode, operands: Sequence[_Wanted]) -> Load:
        for k, (index, _) in enumerate(operands):
            # An iota and random bits are computed from their addresses, so they can be picked from like memory.
            loaded = ("input", "call") if k else _ALWAYS_LOADED
            if self._graph.nodes[index].op not in loaded and index not in self.stored:
                raise MustStore(index)
        source, *indexes = (Load(index, self._graph.nodes[index].dtype, place) for index, place in operands)
        return source._replace(gathers=tuple(zip(indexes, node.value, strict=True)))
