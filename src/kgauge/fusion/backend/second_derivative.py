"""A backward pass with create_graph=True, which AOTAutograd's graphs do not support. Eager computes it again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kgauge.compat import torch as torch_compat
from kgauge.compat import torch_compile as compat
from kgauge.errors import FuseError

aten = torch.ops.aten
_AGREEMENT = 0.1  # of the gradients' norm: far above bfloat16's rounding, and below another draw's effect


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


class Rerun:
    """One call of a graph, with all that it takes to make it again."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], masks: Sequence[Any]) -> None:
        self._function, self._args, self._masks = function, list(args), list(masks)
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in ("cpu", "cuda")
        ]
        self._numbers: dict[int, int] = {}  # a result's position, and its number among the node's

    def attach(self, results: Sequence[Any]) -> None:
        nodes: list[Any] = [getattr(x, "grad_fn", None) for x in results]
        if node := next((x for x in nodes if type(x).__name__ == "CompiledFunctionBackward" and not x.metadata), None):
            node.metadata["kgauge"] = True  # so that a graph which merely passes a result on does not claim it
            self._numbers = {k: results[k].output_nr for k, x in enumerate(nodes) if x is node}
            self._edges = node.next_functions
            node.register_hook(self._after_backward)

    def _after_backward(self, found: Sequence[Any], given: Sequence[Any]) -> Sequence[Any] | None:
        if torch.is_grad_enabled():
            return self._differentiable(found, given)
        if not compat.keeps_graph():
            self._args, self._masks = [], []
        return None

    def _differentiable(self, found: Sequence[Any], given: Sequence[Any]) -> Sequence[Any]:
        # Copies, so that an input which was computed from another one counts once, and a write changes nothing.
        copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in self._args]
        owners = {
            torch.autograd.graph.get_gradient_edge(x)[:2]: k
            for k, x in enumerate(self._args)
            if getattr(x, "requires_grad", False)
        }
        wanted = {
            at: torch.autograd.graph.get_gradient_edge(copies[owners[edge]])
            for at, edge in enumerate(self._edges)
            if edge in owners and found[at] is not None
        }
        (_, cpu_dtype, on_cpu), (_, cuda_dtype, on_cuda) = self._autocast
        with (
            torch.autocast("cpu", cpu_dtype, on_cpu),
            torch.autocast("cuda", cuda_dtype, on_cuda),
            _SameDraws(self._masks),
            torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []),
        ):
            results = self._function(*copies)
        pairs = {number: results[k] for k, number in self._numbers.items() if given[number] is not None}
        again = torch.autograd.grad(
            list(pairs.values()), list(wanted.values()), [given[n] for n in pairs], create_graph=True, allow_unused=True
        )
        replaced = list(found)
        for at, gradient in zip(wanted, again, strict=True):
            replaced[at] = torch.zeros_like(found[at]) if gradient is None else gradient
        with torch.no_grad():
            error, size = (
                sum(float(x.float().square().sum()) for x in each)
                for each in ((replaced[at] - found[at] for at in wanted), (found[at] for at in wanted))
            )
        if error > _AGREEMENT**2 * size:
            raise FuseError(
                "A second derivative needs the compiled graph run again in eager, which gave other gradients: it draws "
                "random numbers beside dropout, or an input has changed since. Use the plain model for that."
            )
        return tuple(replaced)
