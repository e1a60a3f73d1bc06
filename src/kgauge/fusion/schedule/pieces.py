"""Lowers an array of the tensor IR to pieces: boxes in which every read and write has plain strides."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kgauge.errors import FuseError
from kgauge.fusion.ir.affine import Affine, Remap, Split, relaid, squeezed, within
from kgauge.fusion.ir.graph import GraphBuilder, Node, constant_value
from kgauge.fusion.ir.tensors import ELEMENTWISE, IndexRule, Ref, TensorGraph, TensorNode
from kgauge.fusion.ir.views import Shape
from kgauge.runtime.dtypes import DType

_MAX_NODES = 80_000
_ALWAYS_LOADED = ("input", "iota", "random", "call")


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


class MustStore(Exception):
    """This node cannot be computed where it is read, so it must be in memory first."""

    def __init__(self, node: int) -> None:
        self.node = node


_Wanted = tuple[int, Affine]


class Lowering:
    """Pieces of the same extents share a builder, and so their common subexpressions."""

    def __init__(self, graph: TensorGraph, stored: set[int], regions: int) -> None:
        self._graph, self.stored = graph, stored
        self._max_pieces = 16 + 2 * regions
        self._builders: dict[Shape, tuple[GraphBuilder, dict[_Wanted, int]]] = {}

    def pieces(self, ref: Ref, slot: int, target: Affine, computing: int | None = None) -> list[Piece]:
        """Those that write `ref` to `target`. The stored node `computing` is not read. It may raise `MustStore`."""
        first = squeezed(ref.shape)
        pending, found = [(first.box, first.of(Affine(ref.offset, ref.strides)), first.of(target))], list[Piece]()
        for _ in range(8 * self._max_pieces):
            box, source, place = pending.pop()
            try:
                value = self._value(box, (ref.node, source), computing)
            except Split as split:
                pending += [(part.box, part.of(source), part.of(place)) for part in reversed(split.parts)]
                if len(pending) + len(found) > self._max_pieces:
                    break
            else:
                write = Write(slot, self._graph.dtype(ref), place, value)
                found.append(Piece(box, self._builders[box][0], (write,), bool(pending or found)))
                if not pending:
                    return found
        raise MustStore(self._splitter)

    def _value(self, box: Shape, root: _Wanted, computing: int | None) -> int:
        """Depth first without recursion, since a chain may be thousands long."""
        builder, known = self._builders.setdefault(box, (GraphBuilder(), {}))
        stack: list[tuple[_Wanted, Sequence[_Wanted] | None]] = [(root, None)]
        if root[0] == computing:
            known.pop(root, None)
        while stack:
            wanted, operands = stack.pop()
            if wanted in known:
                continue
            index, place = wanted
            node = self._graph.nodes[index]
            if node.op in _ALWAYS_LOADED or (index in self.stored and index != computing):
                known[wanted] = builder.add(Node("input", node.dtype, value=Load(index, node.dtype, place)))
            elif operands is None:
                try:
                    operands = self._operands(node, box, place)
                except Split:
                    self._splitter = index
                    raise
                stack.append((wanted, operands))
                stack += [(operand, None) for operand in reversed(operands) if node.op != "gather"]
            else:
                known[wanted] = self._emit(builder, index, operands, known)
        if len(builder.nodes) > _MAX_NODES:
            raise FuseError(f"Cannot fuse views that multiply into over {_MAX_NODES:,} operations. Split the function.")
        return known.pop(root) if root[0] == computing else known[root]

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

    def _emit(self, builder: GraphBuilder, index: int, operands: Sequence[_Wanted], known: dict[_Wanted, int]) -> int:
        node, line = self._graph.nodes[index], self._graph.lines[index]
        if node.op == "gather":
            return builder.add(Node("input", node.dtype, value=self._gathered(node, operands)), line)
        args = tuple(known[operand] for operand in operands)
        if node.op in ("copy", "assemble"):  # what nothing has written may hold anything
            return args[0] if args else builder.add(Node("constant", node.dtype, value=constant_value(0, node.dtype)))
        if node.op == "bitcast" and isinstance(load := builder.nodes[args[0]].value, Load):  # which keeps a NaN's bits
            return builder.add(Node("input", node.dtype, value=load._replace(dtype=node.dtype)))
        assert node.op in ELEMENTWISE or node.op in ("scalar", "constant"), node.op
        return builder.add(Node(node.op, node.dtype, args, node.value), line)

    def _gathered(self, node: TensorNode, operands: Sequence[_Wanted]) -> Load:
        for index, _ in operands:
            if self._graph.nodes[index].op not in ("input", "call") and index not in self.stored:
                raise MustStore(index)
        source, *indexes = (Load(index, self._graph.nodes[index].dtype, place) for index, place in operands)
        return source._replace(gathers=tuple(zip(indexes, node.value, strict=True)))
