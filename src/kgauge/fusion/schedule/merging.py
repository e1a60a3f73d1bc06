"""Joins pieces into kernels that read each input once, and widens operands whose elements are interleaved."""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from kgauge.fusion.ir.affine import Affine, Remap, common_box
from kgauge.fusion.ir.graph import PACKING, GraphBuilder, Node
from kgauge.fusion.schedule.nesting import nesting_of
from kgauge.fusion.schedule.pieces import Load, Piece, Write
from kgauge.runtime.dtypes import BY_NAME, DType

T = TypeVar("T", Load, Write)
_MAX_OPERANDS = 96  # past this, a kernel's parameters may not fit


def merged(pieces: Sequence[Piece]) -> list[Piece]:
    kernels: list[tuple[Piece, set[Load]]] = []
    for piece in pieces:
        loads = set(piece.loads())
        for at, (kernel, theirs) in enumerate(kernels):
            room = len(loads | theirs) + len(kernel.writes) < _MAX_OPERANDS
            if room and (both := _together(kernel, theirs, piece, loads)) and _gains(both, len(loads) + len(theirs)):
                kernels[at] = both
                break
        else:
            kernels.append((piece, loads))
    return [kernel for kernel, _ in kernels]


def _gains(joined: tuple[Piece, set[Load]], loads_apart: int) -> bool:
    """A kernel that reduces takes on other work only to save a read."""
    piece, loads = joined
    return not piece.reductions() or (len(loads) < loads_apart and nesting_of(piece) is not None)


def _together(first: Piece, these: set[Load], second: Piece, those: set[Load]) -> tuple[Piece, set[Load]] | None:
    """Any way of running through two boxes side by side is right. The one that shares the most loads is quickest."""
    is_part = first.is_part or second.is_part
    if math.prod(first.box) != math.prod(second.box):
        return None
    best, most = None, len(these & those) if first.box == second.box else 0
    for maps in _pairings(first.box, these, second.box, those) if most < min(len(these), len(those)) else ():
        shared = len({load.remapped(maps[0]) for load in these} & {load.remapped(maps[1]) for load in those})
        if shared > most:
            best, most = maps, shared
    if best is None and first.box != second.box:
        return None
    if best is None and first.builder is second.builder:
        return Piece(first.box, first.builder, first.writes + second.writes, is_part), these | those
    same = Remap(first.box, tuple((axis, 1) for axis in range(len(first.box))))
    builder, maps = GraphBuilder(), best or (same, same)
    both = Piece(maps[0].box, builder, _moved(first, maps[0], builder) + _moved(second, maps[1], builder), is_part)
    return both, set(both.loads())


def _pairings(
    first: tuple[int, ...], these: set[Load], second: tuple[int, ...], those: set[Load]
) -> Iterator[tuple[Remap, Remap]]:
    """For each array that both read: both boxes in the order in which that array is stored."""
    places = [{load.node: load.place for load in sorted(loads, reverse=True)} for loads in (these, those)]
    for node in sorted(places[0].keys() & places[1].keys()):
        a, b = (sorted(range(len(at[node].strides)), key=lambda axis: -abs(at[node].strides[axis])) for at in places)
        if maps := common_box(tuple(first[axis] for axis in a), tuple(second[axis] for axis in b)):
            one, other = (
                Remap(m.box, tuple((order[axis], step) for axis, step in m.axes))
                for m, order in zip(maps, (a, b), strict=True)
            )
            yield one, other


def _moved(piece: Piece, remap: Remap, builder: GraphBuilder) -> tuple[Write, ...]:
    roots = [write.value for write in piece.writes]
    values = builder.copy(
        piece.builder, roots, lambda load: _input(builder, load.remapped(remap)), lambda x: x.remapped(remap)
    )
    return tuple(
        w._replace(place=remap.of(w.place), value=value) for w, value in zip(piece.writes, values, strict=True)
    )


def _input(builder: GraphBuilder, load: Load) -> int:
    return builder.add(Node("input", load.dtype, value=load))


def widened(piece: Piece, address_of_node: Callable[[int], int | None], address_of_slot: Callable[[int], int]) -> Piece:
    """Two or four operands that alternate in memory, as even and odd columns do, become one of wider integers.

    The functions give an array's address modulo 16, or None for what is not in memory.
    """
    if piece.reductions() and (nesting := nesting_of(piece)) and nesting.group is not None:
        return piece  # its groups were fitted to the widths that it has
    loads = [(x, x.node, address_of_node(x.node)) for x in piece.loads() if not x.gathers]
    reads, writes = _runs(loads), _runs([(x, x.slot, address_of_slot(x.slot)) for x in piece.writes])
    if not (reads or writes):
        return piece
    builder, parts = GraphBuilder(), {load: (run, k) for run in reads for k, load in enumerate(run)}

    def constant(value: int, dtype: DType) -> int:
        return builder.add(Node("constant", dtype, value=value))

    def unpacked(load: Load) -> int:
        if load not in parts:
            return _input(builder, load)
        run, k = parts[load]
        wide = _unsigned(load.dtype.bits * len(run))
        word = _input(builder, Load(load.node, wide, _divided(run[0].place, len(run))))
        shifted = builder.add(Node("right_shift", wide, (word, constant(k * load.dtype.bits, wide))))
        return builder.add(
            Node("bitcast", load.dtype, (builder.add(Node("cast", _unsigned(load.dtype.bits), (shifted,))),))
        )

    values = dict(
        zip(piece.writes, builder.copy(piece.builder, [w.value for w in piece.writes], unpacked), strict=True)
    )
    packed = []
    for run in writes:
        bits, wide = run[0].dtype.bits, _unsigned(run[0].dtype.bits * len(run))
        word = constant(0, wide)
        for k, write in enumerate(run):
            part = builder.add(
                Node("cast", wide, (builder.add(Node("bitcast", _unsigned(bits), (values.pop(write),), PACKING)),))
            )
            shifted = builder.add(Node("left_shift", wide, (part, constant(k * bits, wide))))
            word = builder.add(Node("bitwise_or", wide, (word, shifted)))
        packed.append(Write(run[0].slot, wide, _divided(run[0].place, len(run)), word))
    return Piece(
        piece.box, builder, (*packed, *(w._replace(value=value) for w, value in values.items())), piece.is_part
    )


def _runs(operands: Sequence[tuple[T, int, int | None]]) -> list[list[T]]:
    """Those that lie next to each other, fill their stride, and start on a boundary of their joint size."""
    alike: dict[object, dict[int, T]] = collections.defaultdict(dict)
    for operand, array, _ in operands:
        alike[array, operand.dtype, operand.place.strides][operand.place.offset] = operand
    runs = []
    for operand, array, address in operands:
        place: Affine = operand.place
        offset, size = place.offset, operand.dtype.itemsize
        strides: tuple[int, ...] = place.strides
        count = min(filter(None, map(abs, strides)), default=0)
        others = alike[array, operand.dtype, strides]
        if count in (2, 4) and count * size <= 8 and address is not None and address % (count * size) == 0:
            run = [others[offset + k] for k in range(count) if offset + k in others]
            if len(run) == count and not any(step % count for step in (offset, *strides)):
                runs.append(run)
    return runs


def _divided(place: Affine, count: int) -> Affine:
    return Affine(place.offset // count, tuple(stride // count for stride in place.strides))


def _unsigned(bits: int) -> DType:
    return BY_NAME[f"uint{bits}"]
