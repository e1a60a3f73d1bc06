"""Runs a user's function on stand-ins, and keeps what it computed."""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kgauge.errors import FuseError, InputError
from kgauge.fusion.frontends import symbols
from kgauge.fusion.frontends.frontend import Frontend, Refusal, Spec
from kgauge.fusion.frontends.traced import Traced
from kgauge.fusion.frontends.tracing import Tracer, is_users
from kgauge.fusion.ir.tensors import Ref, TensorGraph
from kgauge.runtime.arrays.libraries import library_of
from kgauge.runtime.arrays.nested import leaves, mapped
from kgauge.runtime.arrays.view import ArrayView

Rebuild = Callable[[list[Any], Sequence[Any]], Any]
"""Takes the results and the call's arguments, and gives what the function returned."""


class Result(NamedTuple):
    value: Ref
    spec: Spec


def only(results: list[Any], args: Sequence[Any]) -> Any:
    return results[0]


def listed(results: list[Any], args: Sequence[Any]) -> Any:
    return results


@dataclasses.dataclass(frozen=True)
class Recording:
    graph: TensorGraph
    scalars: Sequence[Callable[[Sequence[Any]], Any]]
    results: Sequence[Result]
    rebuild: Rebuild = listed
    writes: Sequence[tuple[int, Result]] = ()  # an argument that the function changes, and its last value
    draws: bool = False  # whether a seed must follow the arguments
    uses_shapes: bool = True
    gradients: Any = None  # for the results, and then the writes
    log: Sequence[Any] = ()

    def without_writes(self) -> "Recording":
        """The changed arguments' values are further results, and all come as a list."""
        return dataclasses.replace(
            self, results=[*self.results, *(x for _, x in self.writes)], writes=(), rebuild=listed
        )


class CallArguments(NamedTuple):
    """A call's arguments, flattened."""

    args: Sequence[Any]
    views: Sequence[ArrayView | None]  # None for what no kernel reads from memory


def record(
    function: Callable[..., Any], frontend: Frontend, device: int, call: CallArguments, *, constants_vary: bool
) -> Recording:
    """With the numbers among the arguments as they are."""
    with explained():
        return _record(
            function, frontend.tracer(frontend, device, len(call.args), constants_vary=constants_vary), call, False
        )


def record_for_any_numbers(
    function: Callable[..., Any],
    frontend: Frontend,
    device: int,
    call: CallArguments,
    exact: Recording,
    *,
    constants_vary: bool,
) -> Recording | None:
    """With those numbers as parameters. It counts only if it does just what `exact` did with the real ones.

    That catches a branch on a number's type, and arithmetic that the library does on it out of sight. It raises
    `NeedsValue` for a function that is seen to look at one.
    """
    trace = frontend.tracer(frontend, device, len(call.args), constants_vary=constants_vary)
    try:
        general = _record(function, trace, call, True)
    except (Exception, Refusal):
        return None
    return general if general.log == exact.log else None


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Whatever goes wrong in a trace names the user's line."""
    try:
        yield
    except Refusal as refusal:
        raise FuseError(f"Cannot fuse {refusal}{_users_line(refusal)}. {refusal.cure}") from None
    except InputError as error:
        raise InputError(f"Cannot fuse the call{_users_line(error)}. {error}") from None
    except Exception as error:
        raise FuseError(
            f"Cannot fuse the call{_users_line(error)}. It raised {type(error).__name__}: {error}"
        ) from error


def _record(function: Callable[..., Any], trace: Tracer, call: CallArguments, symbolic: bool) -> Recording:
    arrays: dict[int, tuple[int, Any]] = {}  # an array that is passed twice has one stand-in

    def stand_in(position: int, value: Any, view: ArrayView | None) -> Any:
        if view is None and (symbols.is_number(value) or library_of(value) is None):
            return symbols.argument(position, value, trace.tags) if symbolic and type(value) in (int, float) else value
        if id(value) not in arrays:
            arrays[id(value)] = position, trace.stand_in(position, value, view)
        return arrays[id(value)][1]

    with trace.running():
        stand_ins = [stand_in(position, *pair) for position, pair in enumerate(zip(*call, strict=True))]
        returned = trace.call(function, *stand_ins)
    changed = {position: x for position, x in arrays.values() if _traced(trace, x, x)._storage.writes}
    if any(call.views[position] is None for position in changed):
        raise Refusal("a write to a CPU tensor beside GPU tensors", "Change it outside the fused function.")
    places = {id(x): ~position for position, x in changed.items()}  # a changed argument is returned as itself
    outputs = list({id(x): x for _, x in leaves(returned) if x is not None and id(x) not in places}.values())
    if not (outputs or changed):
        _traced(trace, None, returned)
    places |= {id(x): k for k, x in enumerate(outputs)}
    traced = [_traced(trace, x, returned) for x in (*outputs, *changed.values())]
    results = [Result(trace.read(x), x._spec.dense()) for x in traced]
    picks = [None if x is None else places[id(x)] for _, x in leaves(returned)]
    trace.note("return", (traced, picks))
    gradients = trace.gradients([*outputs, *changed.values()])
    return Recording(
        trace.graph,
        trace.scalars,
        results[: len(outputs)],
        rebuilder(returned, picks),
        list(zip(changed, results[len(outputs) :], strict=True)),
        trace.streams > 0,
        trace.uses_shapes,
        gradients,
        list(trace.log),
    )


def _traced(trace: Tracer, value: Any, returned: Any) -> Traced:
    if (found := trace.unwrap(value)) is None or found._trace is not trace:
        raise Refusal(
            f"a function that returns {returned!r:.80}",
            "Return arrays that are computed from the arguments, alone or in tuples, lists and dicts.",
        )
    return found


def rebuilder(returned: Any, picks: Sequence[int | None]) -> Rebuild:
    template = mapped(returned, lambda _: None, keep_types=True)
    if template is None and picks == [0]:
        return only
    if type(template) is tuple and not any(template) and picks == list(range(len(template))):
        return lambda results, args: tuple(results)

    def rebuild(results: list[Any], args: Sequence[Any]) -> Any:
        values = (None if k is None else results[k] if k >= 0 else args[~k] for k in picks)
        return next(values) if template is None else mapped(template, lambda _: next(values), keep_types=True)

    return rebuild


def _users_line(error: BaseException) -> str:
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if is_users(frame):
            text = traceback.FrameSummary(frame.f_code.co_filename, line, "").line
            return f" at {frame.f_code.co_filename}:{line}" + (f" (`{text[:120]}`)" if text else "")
    return ""
