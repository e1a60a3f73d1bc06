"""A backward pass with create_graph=True, which AOTAutograd's graphs do not support. Eager computes it again.

A hook on the compiled graph's autograd node swaps its gradients for eager's, which can be differentiated.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from kgauge.compat import torch as torch_compat
from kgauge.compat import torch_compile as compat
from kgauge.errors import FuseError
from kgauge.fusion.backend.script import draw_seeds

aten = torch.ops.aten
_CURE = "Use the plain model with create_graph=True."


class _SameDraws(torch_compat.dispatch_mode()):  # type: ignore[misc]
    """Each dropout gets the mask that the compiled graph drew."""

    def __init__(self, masks: Sequence[Any]) -> None:
        super().__init__()
        self._masks = list(masks)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_dropout = op in (aten.native_dropout.default, aten.bernoulli_.float)
        if not (is_dropout and self._masks and self._masks[0].shape == args[0].shape):
            return op(*args, **kwargs or {})
        mask = self._masks.pop(0)
        return args[0].copy_(mask) if op is aten.bernoulli_.float else (args[0] * mask / (1 - args[1]), mask)


class _Saving(torch.autograd.Function):  # type: ignore[misc]
    """Its node holds tensors as autograd does, so that checkpointing may drop them and a later write is noticed."""

    @staticmethod
    def forward(ctx: Any, anchor: Any, tensors: list[Any]) -> Any:
        ctx.save_for_backward(*tensors)
        return anchor.new_empty(0)


class Rerunnable:
    """A graph that trains, with what each of its calls must keep to be made again."""

    def __init__(self, module: Any) -> None:
        self.function, self.changed = module.forward, compat.changed_inputs(module)
        self.device: Any = None
        self.dropouts, self.draws = 0, False  # `draws` is about torch's own calls
        self._last = threading.local()

    def watching(self, run: compat.Boxed, forward: Any, device: Any) -> compat.Boxed:
        """Dropout's masks are among the results that the forward graph saves."""
        seeded = [x for x in forward.graph.nodes if torch.Tag.nondeterministic_seeded in getattr(x.target, "tags", ())]
        dropouts = [node for node in seeded if node.target is aten.native_dropout.default]
        self.device, self.dropouts, self.draws = device, len(dropouts), len(seeded) > len(dropouts)
        outputs = list(forward.graph.find_nodes(op="output")[0].args[0])
        masks = [outputs.index(x) for node in dropouts for x in node.users if x.args[1] == 1 and x in outputs]

        def call(args: list[Any]) -> Sequence[Any]:
            results = run(args)
            self._last.masks = [results[k] for k in masks]
            return results

        return call if masks else run

    def call(self, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        inputs = list(args)
        for k in self.changed:
            inputs[k] = args[k].clone()
        capturing = self.draws and self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        state = self.generator().get_state() if self.draws and not capturing else None
        results = compiled(*args)
        masks = vars(self._last).pop("masks", [])
        # A changed input's new value, and the base of results that are views, are results of the node too.
        ends = {("result", k): x for k, x in enumerate(results)} | {("input", k): args[k] for k in self.changed}
        ends |= {("base", k): compat.base_of_view(x) for k, x in enumerate(results)}
        edges = {key: _edge(x, key[0]) for key, x in ends.items() if getattr(x, "grad_fn", None)}
        nodes = (node for node, _ in edges.values() if type(node).__name__ == "CompiledFunctionBackward")
        if node := next((x for x in nodes if not x.metadata), None):
            node.metadata["kgauge"] = True  # so that a graph which merely passes a result on does not claim it
            numbers = {number: key for key, (owner, number) in reversed(edges.items()) if owner is node}
            node.register_hook(_Rerun(self, inputs, masks, state, numbers, node.next_functions))
        return results

    def generator(self) -> Any:
        return (
            torch.cuda.default_generators[self.device.index] if self.device.type == "cuda" else torch.default_generator
        )


def _edge(x: Any, role: str) -> tuple[Any, int]:
    copied = role == "input" and type(x.grad_fn).__name__ == "CopyBackwards"
    node, number = x.grad_fn.next_functions[1] if copied else (x.grad_fn, x.output_nr)
    return node, number


class _Rerun:
    def __init__(
        self,
        graph: Rerunnable,
        inputs: list[Any],
        masks: list[Any],
        state: Any,
        numbers: dict[int, tuple[str, int]],
        edges: Sequence[Any],
    ) -> None:
        self._graph, self._state, self._numbers, self._edges = graph, state, numbers, edges
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in ("cpu", "cuda")
        ]
        self._inputs, self._activations = inputs, [k for k, x in enumerate(inputs) if getattr(x, "grad_fn", None)]
        self._saving = None
        if tensors := [*(inputs[k] for k in self._activations), *masks]:
            self._saving = _Saving.apply(torch.empty(0, device="cpu", requires_grad=True), tensors)
        for k in self._activations:
            inputs[k] = None

    def __call__(self, found: Sequence[Any], given: Sequence[Any]) -> Sequence[Any] | None:
        replaced = self._differentiable(found, given) if torch.is_grad_enabled() else None
        if not compat.keeps_graph():
            self._inputs, self._saving = [], None
        return replaced

    @contextlib.contextmanager
    def _as_before(self, masks: Sequence[Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for settings in self._autocast:
                stack.enter_context(torch.autocast(*settings))
            generator = self._graph.generator()
            stack.callback(generator.set_state, generator.get_state())
            if self._state is not None:
                generator.set_state(self._state)
                draw_seeds(self._graph.dropouts, self._graph.device)
            stack.enter_context(_SameDraws(masks))
            yield

    def _differentiable(self, found: Sequence[Any], given: Sequence[Any]) -> Sequence[Any]:
        saved, inputs = () if self._saving is None else self._saving.grad_fn.saved_tensors, list(self._inputs)
        for k, x in zip(self._activations, saved, strict=False):
            inputs[k] = x
        owners = {
            x.grad_fn.next_functions[0] if k in self._graph.changed else tuple(get_gradient_edge(x)[:2]): k
            for k, x in enumerate(inputs)
            if getattr(x, "requires_grad", False)
        }
        # Copies, so that an input which was computed from another one counts once, and a write changes nothing.
        copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in inputs]
        needed = [at for at, gradient in enumerate(found) if gradient is not None and self._edges[at][0] is not None]
        sources = [number for number, gradient in enumerate(given) if gradient is not None]
        if any(self._edges[at] not in owners for at in needed):
            raise FuseError(f"A second derivative cannot follow an input into this compiled graph. {_CURE}")
        wanted = [get_gradient_edge(copies[owners[self._edges[at]]]) for at in needed]
        with self._as_before(saved[len(self._activations) :]):
            results = self._graph.function(*copies)
        ends = {"input": copies, "result": results, "base": list(map(compat.base_of_view, results))}
        pairs = [(ends[role][k], given[n]) for n in sources if n in self._numbers for role, k in [self._numbers[n]]]
        pairs = [(end, gradient) for end, gradient in pairs if getattr(end, "shape", None) == gradient.shape]
        again = torch.autograd.grad(
            [x for x, _ in pairs], wanted, [x for _, x in pairs], create_graph=True, allow_unused=True
        )
        replaced = list(found)
        for at, gradient in zip(needed, again, strict=True):
            replaced[at] = torch.zeros_like(found[at]) if gradient is None else gradient
        narrow = any(on for *_, on in self._autocast) or any(found[at].element_size() < 4 for at in needed)
        _check_agreement(
            [found[at] for at in needed], [replaced[at] for at in needed], [given[n] for n in sources], narrow
        )
        return tuple(replaced)


def _check_agreement(compiled: Sequence[Any], eager: Sequence[Any], given: Sequence[Any], narrow: bool) -> None:
    """It catches whatever made the second run another function than the first."""

    def norm(tensors: Sequence[Any]) -> float:
        return float(functools.reduce(torch.hypot, (x.detach().double().norm().cpu() for x in tensors)))

    tolerance = 0.05 if narrow else 2e-3  # which leaves room for TF32
    if norm([a - b for a, b in zip(compiled, eager, strict=True)]) > tolerance * (
        norm(compiled) + tolerance * norm(given)
    ):
        raise FuseError(
            f"A second derivative needs the compiled graph run again in eager, which gave other gradients. {_CURE}"
        )
