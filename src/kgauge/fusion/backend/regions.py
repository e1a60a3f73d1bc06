"""A group of operators as a fused function: traced through the same tables as `fuse`, and planned for its layouts."""

import dataclasses
import functools
import logging
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from kgauge.compat import torch_compile as compat
from kgauge.errors import FuseError, InputError
from kgauge.fusion.backend.nodes import is_static, is_view, line_of, name_of, value_of
from kgauge.fusion.frontends.frontend import Spec
from kgauge.fusion.frontends.recording import CallArguments, Result, record
from kgauge.fusion.frontends.tracing import laid_out_like, pinned_line
from kgauge.fusion.ir.graph import Line
from kgauge.fusion.ir.layout import PACK_BYTES
from kgauge.fusion.launch.binding import Binding, Runner
from kgauge.fusion.launch.specializer import MAX_SIGNATURES
from kgauge.fusion.launch.torch import FRONTEND
from kgauge.fusion.launch.variants import fastest
from kgauge.fusion.plan import FuseOptions
from kgauge.runtime.arrays.torch import from_torch_dtype
from kgauge.runtime.arrays.view import ArrayView
from kgauge.runtime.bounded import BoundedDict
from kgauge.runtime.device import HOST
from kgauge.runtime.dtypes import INT64
from kgauge.runtime.registry import platform_on

REFUSALS = FuseError, InputError
_RESHAPES = "aten.view.default", "aten._unsafe_view.default"
_UNNAMED = {"getitem", "_to_copy", "clone"}
_log = logging.getLogger("kgauge")


@dataclasses.dataclass(frozen=True)
class _Value:
    number: int  # the inputs come first, then each instruction's result


class _Instruction(NamedTuple):
    target: Callable[..., Any]
    args: Any
    kwargs: Any
    line: Line | None


class Extract:
    """A group's operators without their graph. Those of identical layers have equal keys."""

    def __init__(self, nodes: Sequence[Any], wanted: Collection[Any]) -> None:
        members, steps, self.inputs = set(nodes), list[Any](), list[Any]()

        def visit(node: Any) -> None:
            if node not in members and not is_view(node):
                self.inputs += [node] * (node not in self.inputs)
            elif node not in steps:
                for source in node.all_input_nodes:
                    visit(source)
                steps.append(node)

        for node in nodes:
            visit(node)
        values = {node: _Value(k) for k, node in enumerate((*self.inputs, *steps))}
        self.outputs = [node for node in nodes if node in wanted]
        self.results = [values[node].number for node in self.outputs]
        self.instructions: list[_Instruction] = []
        for node in steps:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            # A trace's own layouts may differ from the graph's, and need a copy where that has none.
            target = torch.reshape if str(node.target) in _RESHAPES else node.target
            self.instructions.append(_Instruction(target, args, kwargs, line_of(node)))
        self.names = list(dict.fromkeys(name_of(node) for node in nodes if node.target is not operator.getitem))
        self.is_static = all(map(is_static, (*self.inputs, *self.outputs)))
        self.examples, self.layouts = ([_example(value_of(x)) for x in side] for side in (self.inputs, self.outputs))
        self.key = repr((self.instructions, self.results, self.examples, self.layouts, self.is_static))


def _example(value: Any) -> Any:
    """A tensor's layout and whether it is on the host, or a number: in the call being compiled."""
    if not isinstance(value, torch.Tensor):
        return compat.hint_of(value) if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value
    shape, strides = (tuple(compat.hint_of(n) or 0 for n in sizes) for sizes in (value.shape, value.stride()))
    return ArrayView(0, shape, strides, from_torch_dtype(value.dtype), HOST if value.is_cpu else value.device.index)


class FusedRegion:
    """Making one plans it for the layouts that its graph was compiled for. It raises one of `REFUSALS`."""

    def __init__(self, extract: Extract, device: int, options: FuseOptions) -> None:
        self._instructions, self._results, self._layouts = extract.instructions, extract.results, extract.layouts
        self._device, self.is_static, self.names = device, extract.is_static, extract.names
        named = [name.strip("_") for name in extract.names if name not in _UNNAMED] or ["copy"]
        code = options.code._replace(name="kg_" + "_".join(named)[:80].strip("_"))
        self._options = options._replace(code=code, one_size=self.is_static)
        views = [x if isinstance(x, ArrayView) and x.device == device else None for x in extract.examples]
        stand_ins = [
            torch.zeros((), dtype=value_of(node).dtype, device="cpu") if isinstance(x, ArrayView) else x
            for node, x in zip(extract.inputs, extract.examples, strict=True)
        ]
        self.binding = self._bind(stand_ins, views)
        self.draws = self.binding.recording.draws
        self.runner = functools.cache(self._runner)
        """Takes the places of the inputs that it may overwrite, and gives a function of all of them.

        If the region draws, an int64 seed follows those. A static one trusts them to have the planned strides.
        """

    def _interpret(self, *args: Any) -> list[Any]:
        values = list(args)
        for target, *given, line in self._instructions:
            args, kwargs = fx.node.map_aggregate(tuple(given), lambda x: values[x.number] if type(x) is _Value else x)
            with pinned_line(line):
                values.append(target(*args, **kwargs))
        return [values[k] for k in self._results]

    def _bind(self, args: Sequence[Any], views: Sequence[ArrayView | None]) -> Binding:
        call = CallArguments([x.detach() if isinstance(x, torch.Tensor) else x for x in args], views)
        with torch.no_grad():
            recording = record(self._interpret, FRONTEND, self._device, call, constants_vary=not self.is_static)
        for (_, spec), layout in zip(recording.results, self._layouts, strict=True):
            if spec.dtype != layout.dtype or (self.is_static and spec.shape != layout.shape):
                raise FuseError("Its results would have other dtypes or shapes than the graph expects.")
        results = [
            Result(
                value,
                spec._replace(strides=layout.strides)
                if self.is_static
                else laid_out_like(Spec(spec.dtype, *layout[1:3]), *spec[:2]),
            )
            for (value, spec), layout in zip(recording.results, self._layouts, strict=True)
        ]
        seed = [ArrayView(0, (1,), (1,), INT64, self._device)] * recording.draws
        recording, info = dataclasses.replace(recording, results=results), platform_on(self._device).info
        return Binding(recording, FRONTEND, self._device, info, self._options, [*views, *seed])

    def _runner(self, spare: frozenset[int]) -> Callable[..., Sequence[Any]]:
        runners: BoundedDict[Hashable, Runner] = BoundedDict(MAX_SIGNATURES)

        def run_any(*args: Any) -> Sequence[Any]:
            inputs = args[: len(args) - self.draws]
            key, pointers = FRONTEND.signature(inputs)
            key = key, *(x for x in inputs if not isinstance(x, torch.Tensor))
            run = runners.get(key) or runners.put(key, self._planned(inputs, spare))
            found: Sequence[Any] = run([*pointers, args[-1].data_ptr()] if self.draws else pointers, args)
            return found

        if not self.is_static or self._options.tune:
            return run_any
        compute, pointer_of = _reusing(self.binding, spare), FRONTEND.pointer_of
        count = len(self.binding.arguments) - self.draws

        def run(*args: Any) -> Sequence[Any]:
            pointers = list(map(pointer_of, args))
            if functools.reduce(operator.or_, pointers[:count], 0) % PACK_BYTES:
                return run_any(*args)
            found: Sequence[Any] = compute(pointers, args)
            return found

        return run

    def _planned(self, args: Sequence[Any], spare: frozenset[int]) -> Runner:
        views = [FRONTEND.library.view(x) if isinstance(x, torch.Tensor) else None for x in args]
        try:
            binding = self._bind(args, [view if view and view.device == self._device else None for view in views])
        except REFUSALS as error:
            _log.warning("Leaving %s to torch at these sizes. %s", ", ".join(self.names), error)
            return lambda pointers, given: self._eagerly(given[: len(args)])
        return _reusing(fastest(binding, FRONTEND, args)[0] if self._options.tune else binding, spare)

    def _eagerly(self, args: Sequence[Any]) -> list[Any]:
        results = []
        for x, layout in zip(self._interpret(*args), self._layouts, strict=True):
            strides = laid_out_like(Spec(layout.dtype, *layout[1:3]), layout.dtype, tuple(x.shape)).strides
            results.append(x.new_empty_strided(x.shape, strides).copy_(x))
        return results


def _reusing(binding: Binding, spare: frozenset[int]) -> Runner:
    return binding.reusing(spare, compat.restrider())
