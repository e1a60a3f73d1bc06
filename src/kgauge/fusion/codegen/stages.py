"""Writes the stages of a kernel that reduces. Each gives the terms of the totals that need only earlier ones.

Stage LAST gives each element's results, and the terms of partial totals. The one after it gives each row's results.
`prepare<STAGE>` computes what a whole row shares, into `known`. `compute<STAGE>` takes one pack.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from kgauge.fusion.codegen.compute import lane_loop, lookup, results, same_in_all_lanes, written
from kgauge.fusion.codegen.lowering import InputForms, c_type, literal, lower, operation
from kgauge.fusion.ir.graph import Graph, Node, constant_value
from kgauge.fusion.ir.operators import OPERATORS
from kgauge.fusion.ir.reductions import Level, Total, identity

_FREE = ("constant", "scalar")
_LIBRARY_CALL = 8  # what one costs, in plain operations
_FEW_ELEMENTS = 32  # up to so many in a thread, a register for each is cheaper than two operations


class Stages:
    def __init__(
        self,
        graph: Graph,
        forms: InputForms,
        levels: Sequence[Level],
        constants: Mapping[str, int],
        eager_rounding: bool,
    ) -> None:
        self._graph, self._levels, self._inputs = graph, levels, len(levels) - len(graph.outputs)
        self._totals = {index: node.value for index, node in enumerate(graph.nodes) if isinstance(node.value, Total)}
        self._numbers = {index: j for j, index in enumerate(self._totals)}
        self._of_row: set[int] = set()
        self._ready: list[int] = []  # the first stage that can compute each node
        for index, node in enumerate(graph.nodes):
            is_total = self._is(index, Level.ROW)
            if is_total or (
                levels[node.value] is Level.ROW
                if isinstance(node.value, int) and node.op == "input"
                else index not in self._totals and self._of_row.issuperset(node.args)
            ):
                self._of_row.add(index)
            self._ready.append(max((self._ready[arg] for arg in node.args), default=0) + is_total)
        self._last = max(self._ready)
        self._across = bool(constants["ACROSS"])
        self._of_pack = set() if self._across else same_in_all_lanes(graph, forms) - self._of_row
        shared = self._of_row | self._of_pack
        self._forms = forms._replace(
            always_fast=bool(self._totals) and not eager_rounding,
            totals={
                index: _from_word(
                    graph.nodes[index],
                    f"total_of_group({j}, terms[{j}])" if self._is(index, Level.GROUP) else f"totals[{j}][lane]",
                )
                for index, j in self._numbers.items()
            },
            divisors={
                index
                for index, node in enumerate(graph.nodes)
                if (node.op, c_type(node.dtype)) == ("divide", "float")
                and self._totals  # without any, the results are those of the other schedules, bit for bit
                and index not in shared
                and node.args[1] in shared
            },
        )
        self._lowered = lower(graph, self._forms, eager_rounding=eager_rounding)
        self._statements = self._lowered.statements
        self._terms = {
            x.node: x.reads[0]
            for x in self._statements
            if x.node in self._totals and x.expression == self._forms.totals[x.node]
        }
        few = constants["PACKS"] * constants["VECTOR"] <= _FEW_ELEMENTS
        self._worth_keeping = None if constants["LOOPS"] else 2 if few else _LIBRARY_CALL
        self._known: set[int] = set()  # statements, as are the next two
        self._computed: set[int] = set()
        self._kept: set[int] = set()
        self._stages_reading = [0] * len(levels)

    def text(self, streamed: Collection[int]) -> list[str]:
        stages = [self._stage(stage) for stage in range(self._last + 2)]
        nodes = [(self._graph.nodes[index], total.combiner) for index, total in self._totals.items()]
        lines = [
            f"typedef {'u64' if any(node.dtype.itemsize == 8 for node, _ in nodes) else 'unsigned'} Word;",
            f"constexpr int TOTALS = {len(nodes)}, LAST = {self._last}, ROW_LANES = ACROSS ? VECTOR : 1;",
            lookup("Level", "level_of", [level.name for level in self._levels]),
            lookup("bool", "is_streamed", [int(k in streamed) for k in range(len(self._levels))]),
            lookup("unsigned", "stages_reading", self._stages_reading),
            lookup(
                "int", "total_written", [-1] * self._inputs + [self._numbers.get(x, -1) for x in self._graph.outputs]
            ),
            lookup("Level", "level_of_total", [total.level.name for total in self._totals.values()] or ["ROW"]),
            lookup("int", "stage_of_total", list(map(self._stage_of, self._totals)) or [0]),
            *_by_total("identity(int j)", [_to_word(node, _identity(node, name)) for node, name in nodes]),
            *_by_total(
                "combine(int j, Word a, Word b)", [_to_word(node, _combined(node, name)) for node, name in nodes]
            ),
            "#include <kgauge/pointwise/totals.cuh>",
            f"struct Known {{ {self._members(self._known, 'ROW_LANES')}}};",
            f"struct Kept {{ {self._members(self._kept, 'VECTOR')}}};",
        ]
        signatures = (
            "prepare({}const Totals& totals, Known& known)",
            "compute({}const Known& known, Kept& kept, Terms& terms)",
        )
        for k, signature in enumerate(signatures):
            lines.append(
                f"template <int STAGE> KG_INLINE void {signature.format('Pack* packs, const Scalars& scalars, ')} {{"
            )
            for stage, bodies in enumerate(stages):
                lines += f" if constexpr (STAGE == {stage}) {{", *bodies[k](), " }"
            lines.append("}")
        return lines

    def _is(self, index: int, level: Level) -> bool:
        return index in self._totals and self._totals[index].level is level

    def _is_total(self, k: int, level: Level) -> bool:
        statement = self._statements[k]
        return self._is(statement.node, level) and statement.reads == (self._terms[statement.node],)

    def _stage_of(self, index: int) -> int:
        return self._ready[index] - 1 if self._is(index, Level.ROW) else self._last

    def _members(self, statements: Iterable[int], lanes: str) -> str:
        return "".join(f"{self._statements[k].type} v{k}[{lanes}]; " for k in sorted(statements))

    def _needed(self, roots: Iterable[int], is_there: Callable[[int], bool]) -> tuple[list[int], list[int]]:
        """The statements to write, and those that are there to be read. A row's total ends the walk."""
        found, there = set(roots), []
        for k in reversed(range(len(self._statements))):
            if k in found and is_there(k):
                found.remove(k)
                there.append(k)
            elif k in found and not self._is_total(k, Level.ROW):
                found.update(self._statements[k].reads)
        return sorted(found), there[::-1]

    def _op(self, k: int) -> str:
        return self._graph.nodes[self._statements[k].node].op

    def _is_of_row(self, k: int) -> bool:
        return self._statements[k].node in self._of_row and not (self._op(k) in _FREE and not self._statements[k].reads)

    def _is_of_pack(self, k: int) -> bool:
        return self._statements[k].node in self._of_pack or (self._op(k) in _FREE and not self._statements[k].reads)

    def _cost(self, k: int) -> int:
        """Of computing it again for each element."""
        statements, _ = self._needed([k], lambda other: self._is_of_row(other) or self._is_of_pack(other))
        ops = [OPERATORS.get(self._op(other)) for other in statements]
        return sum(_LIBRARY_CALL if op.ulps or op.name == "divide" else 1 for op in ops if op)

    def _stage(self, stage: int) -> tuple[Callable[[], list[str]], Callable[[], list[str]]]:
        """The bodies of `prepare` and of `compute`. They can be written once later stages have said what to keep."""
        wanted = (Level.ELEMENT, Level.GROUP) if stage == self._last else (Level.ROW,) if stage > self._last else ()
        outputs = [k for k in range(len(self._graph.outputs)) if self._levels[self._inputs + k] in wanted]
        summed = [
            index for index in self._totals if not self._is(index, Level.GROUP) and self._stage_of(index) == stage
        ]
        roots = [*(self._lowered.results[k] for k in outputs), *(self._terms[index] for index in summed)]
        earlier, limit = frozenset(self._computed), self._worth_keeping

        def is_there(k: int) -> bool:
            return self._is_of_row(k) or (k in earlier and limit is not None and self._cost(k) >= limit)

        own, there = self._needed(roots, is_there)
        fresh, old = self._needed(filter(self._is_of_row, there), self._known.__contains__)
        self._known.update(filter(self._is_of_row, fresh))
        self._computed.update(k for k in own if not self._is_of_pack(k))
        for k in own:
            if isinstance(operand := self._graph.nodes[self._statements[k].node].value, int) and self._op(k) == "input":
                self._stages_reading[operand] |= 1 << stage
        groups = [k for k in own if self._is_total(k, Level.GROUP)]
        loops = self._loops(there, groups, roots)
        before, inside, after = results(self._graph, self._lowered, self._forms, outputs)

        def prepare() -> list[str]:
            body = [
                *self._loads(old, "known"),
                *self._written(fresh),
                *(f"    known.v{k}[lane] = v{k};" for k in fresh if k in self._known),
            ]
            return lane_loop(body, "ROW_LANES")

        def compute() -> list[str]:
            shared = [k for k in there if self._is_of_row(k)]
            lines = [*before, *(f"  const {self._statements[k].type} v{k} = known.v{k}[0];" for k in shared)]
            for at, (once, each, loaded) in enumerate(loops):
                ends = [self._statements[groups[at]].node] if groups[at:] else summed
                body = [
                    *self._loads(shared if self._across else (), "known"),
                    *self._loads(loaded, "kept"),
                    *self._written(each),
                ]
                body += (f"    kept.v{k}[lane] = v{k};" for k in each if k in self._kept)
                body += (
                    f"    terms[{self._numbers[x]}][lane] = {_to_word(self._graph.nodes[x], f'v{self._terms[x]}')};"
                    for x in ends
                )
                lines += *self._written(once), *lane_loop(body if groups[at:] else [*body, *inside])
            return [*lines, *after]

        return prepare, compute

    def _loops(
        self, there: Sequence[int], groups: Sequence[int], roots: Sequence[int]
    ) -> list[tuple[list[int], list[int], list[int]]]:
        """One loop over lanes for each group's terms, and one for the rest.

        For each: the statements before it, those inside it, and the values that it takes from an earlier one.
        """
        loops, done = [], set(there)
        for wanted in [*(self._statements[k].reads for k in groups), roots]:
            statements, before = self._needed(wanted, done.__contains__)
            loaded = [k for k in before if not (self._is_of_row(k) or self._is_of_pack(k))]
            self._kept.update(loaded)
            loops.append(
                (
                    [k for k in statements if self._is_of_pack(k)],
                    [k for k in statements if not self._is_of_pack(k)],
                    loaded,
                )
            )
            done.update(statements)
        return loops

    def _loads(self, statements: Iterable[int], holder: str) -> list[str]:
        return [f"    const {self._statements[k].type} v{k} = {holder}.v{k}[lane];" for k in statements]

    def _written(self, statements: Iterable[int]) -> list[str]:
        return written(self._statements[k] for k in statements)


def _by_total(signature: str, values: Sequence[str]) -> list[str]:
    return [
        f"KG_INLINE Word {signature} {{",
        *(f"  if (j == {j}) return {value};" for j, value in enumerate(values)),
        "  return 0;",
        "}",
    ]


def _identity(node: Node, combiner: str) -> str:
    return literal(Node("constant", node.dtype, value=constant_value(identity(combiner, node.dtype), node.dtype)))


def _combined(node: Node, combiner: str) -> str:
    return operation(combiner, node.dtype, _from_word(node, "a"), _from_word(node, "b"))


def _to_word(node: Node, value: str) -> str:
    return f"kg::to_word<Word, {c_type(node.dtype)}>({value})"


def _from_word(node: Node, word: str) -> str:
    return f"kg::from_word<{c_type(node.dtype)}>({word})"
