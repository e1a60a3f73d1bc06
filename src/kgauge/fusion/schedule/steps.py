"""Turns the tensor IR into steps: kernels and library calls, in an order in which each finds its inputs in memory.

Arrays are known by their slots. The call's arguments come first, then its results, then temporaries.
"""

import collections
import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from kgauge.errors import FuseError
from kgauge.fusion.ir.affine import Affine
from kgauge.fusion.ir.graph import Graph, GraphBuilder, Node, constant_value
from kgauge.fusion.ir.layout import PACK_BYTES, Layout, Operand, Outside
from kgauge.fusion.ir.tensors import LibraryCall, Ref, TensorGraph, TensorNode, span
from kgauge.fusion.ir.views import Shape
from kgauge.fusion.schedule import matching
from kgauge.fusion.schedule.agreement import Agreement
from kgauge.fusion.schedule.matching import Reduced
from kgauge.fusion.schedule.merging import merged, widened
from kgauge.fusion.schedule.nesting import Nest, nesting_of
from kgauge.fusion.schedule.pieces import Load, Lowering, MustStore, Piece, Write
from kgauge.runtime.arrays.view import ArrayView, contiguous_strides
from kgauge.runtime.device import DeviceInfo
from kgauge.runtime.dtypes import DType

NO_SLOT = -1
"""That of an operand which is not in memory. Its offset is its whole address."""
_SMALL = 1 << 18  # elements, whose kernel takes no longer than its launch
_IOTA_ADDRESS, _STREAM_BYTES = 1 << 47, 1 << 48  # as in access.cuh


class Target(NamedTuple):
    """An array that the call must fill."""

    value: Ref
    slot: int
    strides: Shape


class SlotView(NamedTuple):
    slot: int
    view: ArrayView  # its pointer is an offset in bytes


class KernelStep(NamedTuple):
    graph: Graph
    layout: Layout
    places: tuple[tuple[int, int], ...]  # for each operand that the layout addresses: a slot, and an offset in bytes
    scalars: Sequence[int]
    reads: tuple[SlotView, ...]
    writes: tuple[SlotView, ...]
    batch: int | None  # neighbours with the same number do not depend on each other, and may run as one launch
    nesting: Nest
    causes: tuple[str, ...]  # why what it writes to a temporary could not stay in registers


class CallStep(NamedTuple):
    call: LibraryCall
    reads: tuple[SlotView, ...]
    results: tuple[tuple[int, SlotView], ...]  # which of the call's results, and where it must be


class Steps(NamedTuple):
    steps: Sequence[KernelStep | CallStep]
    temporaries: dict[int, tuple[DType, int]]  # by slot, with the number of elements


def make_steps(
    graph: TensorGraph,
    targets: Sequence[Target],
    addresses: Sequence[int],
    slots: int,
    device: DeviceInfo,
    detoured: bool = False,
) -> Steps:
    """`addresses` are the arguments', modulo 16, and temporaries start at `slots`.

    A target among the arguments is written last. If `detoured`, each is complete in a temporary before that.
    """
    summed_once = set[int]()
    while True:
        planner = _Planner(graph, targets, addresses, slots, summed_once)
        planner.split_long_reductions(device)
        steps = planner.plan(detoured)
        if not (again := planner.compared_sums_that_repeat() - summed_once):
            return steps
        summed_once |= again


class _Planner:
    def __init__(
        self, graph: TensorGraph, targets: Sequence[Target], addresses: Sequence[int], slots: int, summed_once: set[int]
    ) -> None:
        self._graph, self._targets, self._addresses, self._first_temporary = graph, targets, addresses, slots
        self._needed = graph.needed_by([target.value for target in targets])
        regions = sum(len(graph.nodes[index].args) for index in self._needed if graph.nodes[index].op == "assemble")
        self._agreement, self._summed_once = Agreement(graph, [target.value for target in targets]), summed_once
        self._lowering = Lowering(graph, regions, self._agreement)
        self._times_reduced: collections.Counter[int] = collections.Counter()
        self._totals: set[int] = set()
        self._homes: dict[int, tuple[int, int]] = {}  # a stored node's slot, and where in it the node's place 0 is
        self._temporaries: dict[int, tuple[DType, int]] = {}
        self._levels: dict[int, int] = {}  # after which round a stored node is complete
        self._rounds: dict[int, list[Piece]] = collections.defaultdict(list)
        self._calls: dict[int, list[CallStep]] = collections.defaultdict(list)

    def split_long_reductions(self, device: DeviceInfo) -> None:
        graph = self._graph
        reductions = {index: graph.nodes[index] for index in self._needed if graph.nodes[index].op == "reduce"}
        rows = {
            (math.prod(node.shape), matching.length_of(matching.runs_of(node)))
            for node in reductions.values()
            if matching.is_along_rows(node)
        }
        self._totals = graph.totals(self._needed) - self._summed_once if reductions else set()
        for index, node in reductions.items():
            if parts := matching.shares(node, rows, device):
                count = math.prod(node.shape)
                shares = node._replace(op="partials", shape=(parts, *node.shape), strides=(count, *node.strides))
                terms = Ref(graph.add(shares, graph.lines[index]).node, (*node.shape, parts), (*node.strides, count))
                self._lowering.completing[index] = node._replace(args=(terms,))
                self._store(terms.node)
            if index in self._summed_once:
                self._store(index)

    def compared_sums_that_repeat(self) -> set[int]:
        return {x for x, times in self._times_reduced.items() if times > 1 and self._agreement.is_summed_once(x)}

    def plan(self, detoured: bool) -> Steps:
        last: list[Piece] = []
        wanted = [target for target in self._targets if math.prod(target.value.shape)]
        if any(self._graph.nodes[index].op == "reduce" for index in self._needed):
            wanted.sort(key=lambda target: -math.prod(target.value.shape))  # totals then follow their readers' boxes
        for value, slot, strides in wanted:
            if detoured and slot < len(self._addresses):
                value = self._copy_of(value)
            pieces = self._lower(value, slot, Affine(0, strides), None)
            if slot < len(self._addresses):
                last += (piece for piece in pieces if not self._changes_nothing(piece))
            else:
                self._add(pieces)
        for slot, _ in self._homes.values():  # a result that others read was written where it belongs
            for pieces in self._rounds.values():
                pieces[:] = (
                    piece for piece in pieces if not (piece.writes[0].slot == slot and self._changes_nothing(piece))
                )
        end = max([0, *self._rounds, *self._calls, *map(self._level, last)])
        self._rounds[end] += last
        self._delay_totals(end)
        steps: list[KernelStep | CallStep] = []
        for level in range(end + 1):
            kernels = sorted(merged(self._rounds[level]), key=self._writes_an_argument)
            before, after = (
                [self._step(k, level) for k in kernels if self._writes_an_argument(k) == late] for late in (False, True)
            )
            steps += *before, *self._calls[level], *after
        return Steps(
            steps if any(isinstance(step, KernelStep) for step in steps) else [*steps, self._idle()], self._temporaries
        )

    def _delay_totals(self, end: int) -> None:
        """A result that nothing waits for goes to a later kernel which computes the same reduction anyway."""
        awaited = {slot for slot, _ in self._homes.values()}
        latest = {
            x.node: level for level in range(end + 1) for piece in self._rounds[level] for x in piece.reductions()
        }
        for level in range(end if latest else 0):
            pieces, self._rounds[level] = self._rounds[level], []
            for piece in pieces:
                later = [] if piece.writes[0].slot in awaited else [latest[x.node] for x in piece.reductions()]
                self._rounds[max([level, *later])].append(piece)

    def _copy_of(self, ref: Ref) -> Ref:
        """A node of its own, in memory."""
        copy = self._graph.add(
            TensorNode("copy", self._graph.dtype(ref), ref.shape, contiguous_strides(ref.shape), (ref,))
        )
        self._store(copy.node)
        return copy

    def _lower(self, ref: Ref, slot: int, target: Affine, computing: int | None) -> list[Piece]:
        while True:
            try:
                pieces = self._lowering.pieces(ref, slot, target, computing)
                if crossed := next((piece for piece in pieces if nesting_of(piece) is None), None):
                    raise MustStore(min(x.node for x in crossed.reductions() if x.node != computing))
            except MustStore as demand:
                if demand.node == computing or demand.node in self._lowering.stored:
                    raise
                self._store(demand.node)
            else:
                for node in (each.node for piece in pieces for load in piece.loads() for each in load.with_indexes()):
                    if self._graph.nodes[node].op == "call":
                        self._store(node)
                return self._sooner(pieces, ref, slot, target, computing)

    def _sooner(self, pieces: list[Piece], ref: Ref, slot: int, target: Affine, computing: int | None) -> list[Piece]:
        """Totals of one size, such as a mean and a variance, come from one kernel rather than wait for each other."""
        nodes, level = self._graph.nodes, max(map(self._level, pieces), default=0)
        awaited = {x.node for piece in pieces for x in piece.loads() if self._levels.get(x.node) == level - 1}
        count = math.prod(ref.shape)
        if not awaited or not all(x in self._totals and math.prod(nodes[x].shape) == count for x in awaited):
            return pieces
        with self._lowering.without(awaited), contextlib.suppress(MustStore):
            found = self._lowering.pieces(ref, slot, target, computing)
            if all(nesting_of(piece) is not None and self._level(piece) < level for piece in found):
                return found
        return pieces

    def _store(self, index: int) -> None:
        node = self._graph.nodes[index]
        if index in self._levels or node.op == "input":
            return
        if node.op == "call":
            return self._call(node)
        slot, origin = self._home(index)
        try:
            first = int(node.op == "partials")  # the kernel finds each share's place itself
            whole = Ref(index, node.shape[first:], node.strides[first:])
            level = self._add(
                self._lower(whole, slot, Affine(origin, whole.strides), index) if math.prod(node.shape) else []
            )
        except MustStore:  # too many pieces, so each write follows the one before, as in eager
            if node.op != "assemble":
                raise FuseError(
                    "Cannot fuse a view that cuts across the rows of what it reads. Take it outside."
                ) from None
            level, regions = -1, node.value
            for arg, (strides, offset) in zip(node.args, regions, strict=True):
                level = self._add(self._lower(arg, slot, Affine(origin + offset, strides), None), level + 1)
        self._levels[index] = level
        self._lowering.store(index)

    def _home(self, index: int) -> tuple[int, int]:
        node = self._graph.nodes[index]
        places = span(node.shape, node.strides)
        results = (
            slot
            for value, slot, strides in self._targets
            if value.node == index
            and span(value.shape, strides) == span(value.shape, value.strides, value.offset) == places
            and all(n == 1 or a == b for n, a, b in zip(value.shape, value.strides, strides, strict=True))
        )
        if (slot := next((slot for slot in results if slot >= len(self._addresses)), None)) is None:
            slot = self._first_temporary + len(self._temporaries)
            self._temporaries[slot] = node.dtype, len(places)
        self._homes[index] = slot, -places.start
        return self._homes[index]

    def _call(self, node: TensorNode) -> None:
        call = node.value[0]
        args = [self._in_memory(arg) for arg in node.args]
        level = max(
            [
                0,
                *(
                    self._levels[arg.node] + (self._graph.nodes[arg.node].op == "call")
                    for arg in args
                    if arg.node in self._levels
                ),
            ]
        )
        siblings = {
            other.value[1]: index
            for index in self._needed
            if (other := self._graph.nodes[index]).op == "call" and other.value[0] is call
        }
        results = tuple(
            (k, SlotView(self._home(index)[0], ArrayView(0, made.shape, made.strides, made.dtype, 0)))
            for k, index in siblings.items()
            for made in [self._graph.nodes[index]]
        )
        self._levels.update(dict.fromkeys(siblings.values(), level))
        reads = tuple(
            self._read(Load(arg.node, self._graph.dtype(arg), Affine(arg.offset, arg.strides)), arg.shape)
            for arg in args
        )
        self._calls[level].append(CallStep(call, reads, results))

    def _in_memory(self, ref: Ref) -> Ref:
        if min(ref.strides, default=0) < 0 or self._graph.nodes[ref.node].op in ("iota", "random"):
            return self._copy_of(ref)
        self._store(ref.node)
        return ref

    def _level(self, piece: Piece) -> int:
        nodes = (each.node for load in piece.loads() for each in load.with_indexes())
        return max((self._levels.get(node, -1) + 1 for node in nodes), default=0)

    def _add(self, pieces: Sequence[Piece], earliest: int = 0) -> int:
        level = max([earliest, *map(self._level, pieces)])
        self._rounds[level] += pieces
        return level

    def _slot(self, index: int) -> tuple[int, int]:
        """And the offset in bytes of the node's place 0."""
        node = self._graph.nodes[index]
        if node.op in ("iota", "random"):
            return NO_SLOT, _IOTA_ADDRESS + (node.op == "random") * _STREAM_BYTES * (1 + (node.value or 0))
        slot, origin = (node.value, 0) if node.op == "input" else self._homes[index]
        return slot, origin * node.dtype.itemsize

    def _address(self, slot: int) -> int:
        return self._addresses[slot] if 0 <= slot < len(self._addresses) else 0

    def _read(self, load: Load, box: Shape) -> SlotView:
        slot, origin = self._slot(load.node)
        shape, strides = (
            (*(r.extent for _, r in load.gathers), *box),
            (*(r.stride for _, r in load.gathers), *load.place.strides),
        )
        return SlotView(
            slot, ArrayView(origin + load.place.offset * load.dtype.itemsize, shape, strides, load.dtype, 0)
        )

    def _written(self, write: Write, box: Shape) -> SlotView:
        return SlotView(
            write.slot, ArrayView(write.place.offset * write.dtype.itemsize, box, write.place.strides, write.dtype, 0)
        )

    def _changes_nothing(self, piece: Piece) -> bool:
        (write,), load = piece.writes, piece.builder.nodes[piece.writes[0].value].value
        return isinstance(load, Load) and self._read(load, piece.box) == self._written(write, piece.box)

    def _writes_an_argument(self, piece: Piece) -> bool:
        return any(write.slot < len(self._addresses) for write in piece.writes)

    def _step(self, piece: Piece, level: int) -> KernelStep:
        def address_of(node: int) -> int | None:
            slot, origin = self._slot(node)
            return None if slot == NO_SLOT else self._address(slot) + origin

        box, builder, writes, is_part = piece = widened(piece, address_of, self._address)
        self._times_reduced.update(x.node for x in piece.reductions())
        loads = sorted(piece.loads(), key=lambda load: self._slot(load.node)[0])
        graph, scalars = builder.extract([write.value for write in writes], loads)
        nesting = nesting_of(piece)
        assert nesting is not None
        if nesting.row:
            nodes = (
                x._replace(value=nesting.total(x.value)) if isinstance(x.value, Reduced) else x for x in graph.nodes
            )
            graph = graph._replace(nodes=tuple(nodes))
        rules = list(
            dict.fromkeys((index, rule.extent, rule.outside) for load in loads for index, rule in load.gathers)
        )
        seeds = {node.args[0].node for load in loads if (node := self._graph.nodes[load.node]).op == "random"}
        rules += [
            (Load(seed, self._graph.nodes[seed].dtype, Affine(0, (0,) * len(box))), 0, Outside.FAILS) for seed in seeds
        ]
        reads, indexes = ([self._read(load, box) for load in group] for group in (loads, [rule[0] for rule in rules]))
        written = [self._written(write, box) for write in writes]

        def operand(name: str, footprint: SlotView, **more: Any) -> Operand:
            slot, view = footprint
            strides = view.strides[len(view.strides) - len(box) :]
            return Operand(name, view.dtype, strides, (self._address(slot) + view.pointer) % PACK_BYTES, **more)

        inputs = []
        for load, read in zip(loads, reads, strict=True):
            steps: dict[int, int] = collections.Counter()
            for index, rule in load.gathers:
                steps[rules.index((index, rule.extent, rule.outside))] += rule.stride
            source = self._graph.nodes[load.node].op if read.slot == NO_SLOT else "memory"
            name = f"input {read.slot}" if 0 <= read.slot < len(self._addresses) else "a computed input"
            inputs.append(operand(name, read, source=source, gathers=tuple(steps.items())))
        numbers = {target.slot: k for k, target in enumerate(self._targets)}
        outputs = (operand(f"output {numbers[x.slot]}" if x.slot in numbers else "a temporary", x) for x in written)
        checked = (
            operand("an index", x, limit=n, outside=outside) for x, (_, n, outside) in zip(indexes, rules, strict=True)
        )
        places = tuple((slot, view.pointer) for slot, view in itertools.chain(reads, written, indexes))
        batch = (
            2 * level + self._writes_an_argument(piece) if is_part or nesting.row or math.prod(box) <= _SMALL else None
        )
        layout = Layout(box, tuple(inputs), tuple(outputs), tuple(checked))
        stored = {self._homes[index][0]: index for index in self._lowering.stored}
        causes = tuple(dict.fromkeys(self._cause(stored[x.slot]) for x in written if x.slot in stored))
        return KernelStep(graph, layout, places, scalars, (*reads, *indexes), tuple(written), batch, nesting, causes)

    def _cause(self, index: int) -> str:
        node, line = self._graph.nodes[index], self._graph.lines[index]
        where = f" at {line[0]}:{line[1]}" if line else ""
        if node.op == "partials":
            return f"The reduction{where} spans many blocks, so a later kernel combines their {node.shape[0]} shares."
        return f"The array{where} is stored, since what reads it runs over other axes, or needs it whole."

    def _idle(self) -> KernelStep:
        """A kernel over no elements, so that every call has a plan."""
        builder, dtype = GraphBuilder(), self._graph.dtype(self._targets[0].value)
        write = Write(
            self._targets[0].slot,
            dtype,
            Affine(0, (1,)),
            builder.add(Node("constant", dtype, value=constant_value(0, dtype))),
        )
        return self._step(Piece((0,), builder, (write,)), 0)
