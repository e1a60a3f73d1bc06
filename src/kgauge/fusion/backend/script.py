"""Writes a graph as straight-line Python: torch's calls and fused regions, with each buffer freed at its last use."""

import collections
import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from kgauge.compat import torch_compile as compat
from kgauge.fusion.backend.grouping import Group
from kgauge.fusion.backend.nodes import base_of, is_static, is_view, line_of, tensors_of, value_of
from kgauge.fusion.backend.regions import Extract, FusedRegion
from kgauge.fusion.backend.reuse import spare_buffers
from kgauge.fusion.ir.graph import Line
from kgauge.fusion.launch.autograd import restrided


class _Statement(NamedTuple):
    targets: Sequence[str]
    expression: str
    reads: Sequence[str]
    unpacks: bool = False


class Script:
    """No text of the user's gets into its source. Constants and operators are reached through generated names."""

    def __init__(self, module: Any, device: Any) -> None:
        self._module, self._device = module, device
        self._globals: dict[str, Any] = {"__name__": __name__}
        self._statements: list[_Statement] = []
        self._inputs = module.graph.find_nodes(op="placeholder")
        self._names = {node: f"input{k}" for k, node in enumerate(self._inputs)}
        self._planned: dict[Any, str] = {}  # what is known to have the dtype and strides that the graph gives it
        self._shared: set[Any] = set()  # what the caller can reach in more ways than by one result
        self._seeds = 0

    def written(
        self, groups: Sequence[Group], regions: Mapping[Group, tuple[Extract, FusedRegion]], copies: Sequence[Any]
    ) -> compat.Boxed:
        (output,) = self._module.graph.find_nodes(op="output")
        spare = spare_buffers(groups, [*copies, output])
        for group in groups:
            self._region(*regions[group], spare[group]) if group.fused else self._call(group.nodes[0])
        for alike in _by_dtypes(copies):
            targets, sources = ([self._name(node.args[k]) for node in alike] for k in (0, 1))
            self._add(
                [],
                f"{self._constant(compat.copy_each)}([{', '.join(targets)}], [{', '.join(sources)}])",
                [*targets, *sources],
            )
        returns = collections.Counter(map(base_of, output.all_input_nodes))
        self._shared = {*self._inputs, *(base for base, count in returns.items() if count > 1)}
        returned, reads = self._text(output.args[0], exact=True)
        if count := len(
            self._module.graph.find_nodes(op="call_function", target=torch.ops.aten.native_dropout.default)
        ):
            draw = functools.partial(draw_seeds, count, self._device)
            self._statements.insert(0, _Statement(["seeds"], f"{self._constant(draw)}().split(1)", []))
        last = {name: k for k, x in enumerate(self._statements) for name in (*x.targets, *x.reads)}
        inputs = [self._names[node] for node in self._inputs]
        lines = [
            f"[{', '.join(inputs)}] = args",
            "args.clear()",
            *(f"del {x}" for x in inputs if x not in last and x not in reads),
        ]
        for k, (made, expression, used, unpacks) in enumerate(self._statements):
            lines.append(f"[{', '.join(made)}] = {expression}" if unpacks else " = ".join((*made, expression)))
            lines += (f"del {name}" for name in dict.fromkeys((*made, *used)) if last[name] == k and name not in reads)
        self.source = "\n    ".join(("def run(args):", *lines, f"return {returned}"))
        exec(compile(self.source, f"{__file__} (generated)", "exec"), self._globals)
        run: compat.Boxed = self._globals["run"]
        return run

    def _constant(self, value: Any) -> str:
        self._globals[name := f"c{len(self._globals)}"] = value
        return name

    def _add(self, nodes: Sequence[Any], expression: str, reads: Sequence[str], *, unpacks: bool = False) -> list[str]:
        targets = [f"v{len(self._statements)}_{k}" for k in range(len(nodes))]
        self._statements.append(_Statement(targets, expression, reads, unpacks))
        return targets

    def _text(self, arguments: Any, *, exact: bool = False) -> tuple[str, list[str]]:
        """Python for nested nodes and constants, and the variables that it reads."""
        reads: dict[Any, str] = {}  # a view that stands there twice is one tensor

        def text(x: Any) -> str:
            if isinstance(x, fx.Node):
                return reads.get(x) or reads.setdefault(x, self._name(x, exact=exact))
            if isinstance(x, tuple | list) and any(isinstance(item, fx.Node | tuple | list) for item in x):
                return ("({},)" if isinstance(x, tuple) else "[{}]").format(", ".join(map(text, x)))
            return self._constant(list(x) if isinstance(x, list) else x)

        return text(arguments), list(reads.values())

    def _name(self, node: Any, *, exact: bool = False) -> str:
        """A chain of views is taken in one step. With `exact`, one of shared memory stays a view to autograd."""
        if not is_view(node):
            return self._names[node]
        base, value = base_of(node), value_of(node)
        if not (isinstance(value, torch.Tensor) and is_static(node) and is_static(base)) or (
            exact and base in self._shared
        ):
            return self._called(node, None, exact=exact)
        name, offset = self._as_planned(base), value.storage_offset() - value_of(base).storage_offset()
        geometry = f"{tuple(value.shape)}, {value.stride()}, {offset}"
        return self._add([node], f"{self._constant(compat.restrider())}({name}, {geometry})", [name])[0]

    def _as_planned(self, node: Any) -> str:
        """torch's calls nearly always give their fake tensors' dtype and strides, but a kernel must not count on it."""
        if node not in self._planned:
            name, dtype, strides = self._names[node], self._constant(value_of(node).dtype), value_of(node).stride()
            mended = f"{self._constant(restrided)}({name}.to({dtype}), {strides})"
            expression = f"{name} if {name}.stride() == {strides} and {name}.dtype is {dtype} else {mended}"
            (self._planned[node],) = self._add([node], expression, [name])
        return self._planned[node]

    def _called(self, node: Any, line: Line | None, *, exact: bool = False) -> str:
        args = [self._text(x, exact=exact) for x in node.args]
        keywords = {key: self._text(x, exact=exact) for key, x in node.kwargs.items()}
        reads = list(dict.fromkeys(name for _, names in (*args, *keywords.values()) for name in names))
        listed = [
            *(text for text, _ in args),
            *(f"**{{{self._constant(key)}: {text}}}" for key, (text, _) in keywords.items()),
        ]
        call = f"{self._constant(compat.direct_call(node.target))}({', '.join(listed)})"
        return self._add([node], self._at(line, call, reads), reads)[0]

    def _call(self, node: Any) -> None:
        if node.op == "get_attr":
            (self._names[node],) = self._add([node], self._constant(operator.attrgetter(node.target)(self._module)), [])
        else:
            launches = compat.is_operator(node.target) or (tensors_of(node) and node.target is not operator.getitem)
            self._names[node] = self._called(node, line_of(node) if launches else None)

    def _region(self, extract: Extract, region: FusedRegion, spare: Collection[Any]) -> None:
        names = [self._as_planned(x) if region.is_static else self._names[x] for x in extract.inputs]
        seed = [f"seeds[{self._seeds}]"] * region.draws
        self._seeds += region.draws
        line, reads = (
            next(filter(None, (x.line for x in reversed(extract.instructions))), None),
            [*names, *["seeds"] * region.draws],
        )
        run = region.runner(frozenset(k for k, node in enumerate(extract.inputs) if node in spare))
        call = self._at(line, f"{self._constant(run)}({', '.join((*names, *seed))})", reads)
        made = dict(zip(extract.outputs, self._add(extract.outputs, call, reads, unpacks=True), strict=True))
        self._names |= made
        self._planned |= made if region.is_static else {}

    def _at(self, line: Line | None, expression: str, reads: Sequence[str]) -> str:
        """In a frame that has the model's file and line, for tracebacks and for `kg.trace`."""
        if line is None:
            return expression
        parameters = ", ".join(reads)
        function: Callable[..., Any] = eval(f"lambda {parameters}: {expression}", self._globals)
        function.__code__ = function.__code__.replace(co_filename=line[0], co_firstlineno=line[1], co_name="<compiled>")
        return f"{self._constant(function)}({parameters})"


def draw_seeds(count: int, device: Any) -> Any:
    """One for each dropout of a graph, before its first call."""
    return torch.randint(-(2**63), 2**63 - 1, (count,), device=device)


def _by_dtypes(copies: Sequence[Any]) -> list[list[Any]]:
    found: dict[Any, list[Any]] = {}
    for node in copies:
        found.setdefault(tuple((x.dtype, x.device) for x in map(value_of, node.args[:2])), []).append(node)
    return list(found.values())
