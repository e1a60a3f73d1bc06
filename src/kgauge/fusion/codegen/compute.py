"""Writes `compute()`: what a kernel does with one pack of each operand."""

import re
from collections.abc import Collection, Mapping, Sequence

from kgauge.fusion.codegen.lowering import c_type, literal, lower, operation
from kgauge.fusion.ir.graph import Graph, Line, Node, constant_value
from kgauge.fusion.ir.reductions import Level, Total, identity

OWN_LINES = "#line"
"""Stands for the directive that goes back to the generated text's own lines."""


def lookup(result: str, name: str, values: Sequence[object]) -> str:
    cases = "".join(f"k == {k} ? {value} : " for k, value in enumerate(values[:-1]) if value != values[-1])
    return f"KG_INLINE constexpr {result} {name}(int k) {{ return {cases}{values[-1]}; }}"


def pointwise_function(graph: Graph, uniform: Collection[int], eager_rounding: bool) -> list[str]:
    body, operations = _lanes(graph, uniform, eager_rounding, range(len(graph.outputs)))
    return [
        f"constexpr int OPERATIONS = {operations};",
        "KG_INLINE void compute(Pack* packs, const Scalars& scalars) {",
        *body,
        "}",
    ]


def staged_function(
    graph: Graph, uniform: Collection[int], levels: Sequence[Level], streamed: Collection[int], eager_rounding: bool
) -> list[str]:
    """For a kernel that reduces. Each stage gives the terms of the totals that need only earlier ones.

    Stage LAST gives each element's results, and the terms of partial totals. The next gives each row's results.
    """
    kinds = {index: node.value for index, node in enumerate(graph.nodes) if isinstance(node.value, Total)}
    numbers = {index: j for j, index in enumerate(kinds)}
    ready: list[int] = []  # the first stage that can compute each node
    for index, node in enumerate(graph.nodes):
        ready.append(
            max((ready[arg] for arg in node.args), default=0) + (index in kinds and kinds[index].level is Level.ROW)
        )
    last, inputs = max(ready), len(levels) - len(graph.outputs)
    stage_of = {index: ready[index] - 1 if total.level is Level.ROW else last for index, total in kinds.items()}
    totals = {
        index: _from_word(
            graph.nodes[index], f"group{j}" if kinds[index].level is Level.GROUP else f"totals[{j}][ACROSS * lane]"
        )
        for index, j in numbers.items()
    }
    reads = [0] * len(levels)
    body = []
    for stage in range(last + 2):
        wanted = (Level.ELEMENT, Level.GROUP) if stage == last else (Level.ROW,) if stage > last else ()
        outputs = [k for k in range(len(graph.outputs)) if levels[inputs + k] in wanted]
        summed = [
            index for index, total in kinds.items() if total.level is not Level.GROUP and stage_of[index] == stage
        ]
        needed = _needed(graph, [*(graph.outputs[k] for k in outputs), *(graph.nodes[x].args[0] for x in summed)])
        body.append(f" if constexpr (STAGE == {stage}) {{")
        for index in needed:
            if isinstance(k := graph.nodes[index].value, int) and graph.nodes[index].op == "input":
                reads[k] |= 1 << stage
            elif index in kinds and kinds[index].level is Level.GROUP:
                j = numbers[index]
                body += _lanes(graph, uniform, eager_rounding, (), {j: index}, totals)[0]
                body.append(f"  const Word group{j} = total_of_group({j}, terms[{j}]);")
        body += *_lanes(graph, uniform, eager_rounding, outputs, {numbers[x]: x for x in summed}, totals)[0], " }"
    nodes = [(graph.nodes[index], total.combiner) for index, total in kinds.items()]
    sources = [numbers.get(node, -1) for node in graph.outputs]
    return [
        f"typedef {'u64' if any(node.dtype.itemsize == 8 for node, _ in nodes) else 'unsigned'} Word;",
        f"constexpr int TOTALS = {len(kinds)}, LAST = {last};",
        lookup("Level", "level_of", [level.name for level in levels]),
        lookup("bool", "is_streamed", [int(k in streamed) for k in range(len(levels))]),
        lookup("unsigned", "stages_reading", reads),
        lookup("int", "total_written", [-1] * inputs + sources),
        lookup("Level", "level_of_total", [total.level.name for total in kinds.values()]),
        lookup("int", "stage_of_total", list(stage_of.values())),
        "KG_INLINE Word identity(int j) {",
        *(f"  if (j == {j}) return {_to_word(node, _identity(node, name))};" for j, (node, name) in enumerate(nodes)),
        "  return 0;",
        "}",
        "KG_INLINE Word combine(int j, Word a, Word b) {",
        *(f"  if (j == {j}) return {_to_word(node, _combined(node, name))};" for j, (node, name) in enumerate(nodes)),
        "  return 0;",
        "}",
        "#include <kgauge/pointwise/totals.cuh>",
        "template <int STAGE>",
        "KG_INLINE void compute(Pack* packs, const Scalars& scalars, const Totals& totals, Terms& terms) {",
        *body,
        "}",
    ]


def _needed(graph: Graph, roots: Sequence[int]) -> list[int]:
    """Up to the totals of earlier stages."""
    found = set(roots)
    for index in reversed(range(len(graph.nodes))):
        value = graph.nodes[index].value
        if index in found and not (isinstance(value, Total) and value.level is Level.ROW):
            found.update(graph.nodes[index].args)
    return sorted(found)


def _identity(node: Node, combiner: str) -> str:
    return literal(Node("constant", node.dtype, value=constant_value(identity(combiner, node.dtype), node.dtype)))


def _combined(node: Node, combiner: str) -> str:
    return operation(combiner, node.dtype, _from_word(node, "a"), _from_word(node, "b"))


def _to_word(node: Node, value: str) -> str:
    return f"kg::to_word<Word, {c_type(node.dtype)}>({value})"


def _from_word(node: Node, word: str) -> str:
    return f"kg::from_word<{c_type(node.dtype)}>({word})"


def _lanes(
    graph: Graph,
    uniform: Collection[int],
    eager_rounding: bool,
    outputs: Sequence[int],
    summed: Mapping[int, int] = {},
    totals: Mapping[int, str] = {},
) -> tuple[list[str], int]:
    """A loop over lanes that gives these outputs, and the terms of these totals; and its number of operations."""
    roots = (*(graph.outputs[k] for k in outputs), *(graph.nodes[index].args[0] for index in summed.values()))
    lowered = lower(graph._replace(outputs=roots), uniform, eager_rounding=eager_rounding, totals=totals)
    terms = zip(summed.items(), lowered.results[len(outputs) :], strict=True)
    single = {k for k in outputs if len(graph.sources("input")) + k in uniform}
    lines = [
        *(
            f"  {c_type(graph.nodes[graph.outputs[k]].dtype)} out{k}[{1 if k in single else 'VECTOR'}];"
            for k in outputs
        ),
        "  KG_UNROLL for (int lane = 0; lane < VECTOR; ++lane) {",
        *(f"{_directive(line)}\n    {statement}" for statement, line in lowered.statements),
        OWN_LINES,
        *(
            f"    {'if (!lane) ' * (k in single)}out{k}[lane] = {result};"
            for k, result in zip(outputs, lowered.results, strict=False)
        ),
        *(f"    terms[{j}][lane] = {_to_word(graph.nodes[index], result)};" for (j, index), result in terms),
        "  }",
        *(f"  {form}::put(packs[INPUTS + {k}], out{k});" for k, form in zip(outputs, lowered.formats, strict=False)),
    ]
    return lines, len(lowered.statements)


def _directive(line: Line | None) -> str:
    """It leads a profiler from the machine code to the user's Python line."""
    if line is None:
        return OWN_LINES
    path = re.sub(r'["\\\x00-\x1f\ud800-\udfff]', "_", line[0])
    return f'#line {max(line[1], 1)} "{path}"'
