"""Writes `compute()`: what a kernel does with one pack of each operand.

NVRTC does not reliably share equal expressions between lanes, so whatever they share is computed outside their loop.
"""

import re
from collections.abc import Iterable, Sequence

from kgauge.fusion.codegen.lowering import InputForms, Lowered, Statement, c_type, lower
from kgauge.fusion.ir.graph import Graph, Line

OWN_LINES = "#line"
"""Stands for the directive that goes back to the generated text's own lines."""


def lookup(result: str, name: str, values: Sequence[object]) -> str:
    cases = "".join(f"k == {k} ? {value} : " for k, value in enumerate(values[:-1]) if value != values[-1])
    return f"KG_INLINE constexpr {result} {name}(int k) {{ return {cases}{values[-1]}; }}"


def pointwise_function(graph: Graph, forms: InputForms, eager_rounding: bool) -> list[str]:
    lowered, shared = lower(graph, forms, eager_rounding=eager_rounding), same_in_all_lanes(graph, forms)
    before, inside, after = results(graph, lowered, forms, range(len(graph.outputs)))
    return [
        f"constexpr int OPERATIONS = {len(lowered.statements)};",
        "KG_INLINE void compute(Pack* packs, const Scalars& scalars) {",
        *written(x for x in lowered.statements if x.node in shared),
        *before,
        *lane_loop([*written(x for x in lowered.statements if x.node not in shared), *inside]),
        *after,
        "}",
    ]


def same_in_all_lanes(graph: Graph, forms: InputForms) -> set[int]:
    found: set[int] = set()
    for index, node in enumerate(graph.nodes):
        is_uniform = node.value in forms.uniform and node.value not in forms.counting
        if node.op == "reduce" or (is_uniform if node.op == "input" else found.issuperset(node.args)):
            found.add(index)
    return found


def written(statements: Iterable[Statement]) -> list[str]:
    lines = [f"{_directive(x.line)}\n    const {x.type} {x.name} = {x.expression};" for x in statements]
    return [*lines, OWN_LINES] if lines else []


def lane_loop(body: Sequence[str], lanes: str = "VECTOR") -> list[str]:
    return [f"  KG_UNROLL for (int lane = 0; lane < {lanes}; ++lane) {{", *body, "  }"] if body else []


def results(graph: Graph, lowered: Lowered, forms: InputForms, outputs: Sequence[int]) -> tuple[list[str], ...]:
    """What packs these outputs: before a loop over lanes, inside it, and after it."""
    single = {k for k in outputs if len(graph.sources("input")) + k in forms.uniform}
    return (
        [f"  {c_type(graph.nodes[graph.outputs[k]].dtype)} out{k}[{1 if k in single else 'VECTOR'}];" for k in outputs],
        [f"    {'if (!lane) ' * (k in single)}out{k}[lane] = v{lowered.results[k]};" for k in outputs],
        [f"  {lowered.formats[k]}::put(packs[INPUTS + {k}], out{k});" for k in outputs],
    )


def _directive(line: Line | None) -> str:
    """It leads a profiler from the machine code to the user's Python line."""
    if line is None:
        return OWN_LINES
    path = re.sub(r'["\\\x00-\x1f\ud800-\udfff]', "_", line[0])
    return f'#line {max(line[1], 1)} "{path}"'
