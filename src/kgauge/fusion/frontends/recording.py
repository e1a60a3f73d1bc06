"""Runs a user's function once on stand-ins, and keeps what it computed."""

import dataclasses
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kgauge.errors import FuseError, InputError
from kgauge.fusion.frontends import symbols
from kgauge.fusion.frontends.frontend import Frontend, Refusal, Spec
from kgauge.fusion.frontends.traced import Traced
from kgauge.fusion.frontends.tracing import CLOSED_OVER, Leaf, Tracer
from kgauge.fusion.ir.graph import GraphBuilder
from kgauge.runtime.arrays.view import ArrayView

_OWN_CODE = str(Path(__file__).parents[2])
_LIBRARIES = {"torch", "numpy", "cupy"}


class Result(NamedTuple):
    node: int
    spec: Spec


@dataclasses.dataclass(frozen=True)
class Recording:
    builder: GraphBuilder
    leaves: Sequence[Leaf]
    scalars: Sequence[Callable[[Sequence[Any]], Any]]
    results: Sequence[Result]
    rebuild: Callable[[list[Any]], Any]  # puts the results into the tuple, list or dict that the function returned

    @staticmethod
    def flatten(returned: Any) -> list[Any]:
        return split_structure(returned)[0]


class CallArguments(NamedTuple):
    """A call's arguments, flattened: those by position, then those by name."""

    args: Sequence[Any]
    names: tuple[str, ...]
    views: Sequence[ArrayView | None]  # None for what is no array


def record(
    function: Callable[..., Any],
    frontend: Frontend,
    device: int,
    call: CallArguments,
    *,
    symbolic: bool,
    constants_vary: bool,
) -> Recording:
    """With `symbolic`, Python's numbers among the arguments stay parameters; it may then raise `NeedsValue`."""
    trace = Tracer(frontend, device, constants_vary=constants_vary)
    try:
        stand_ins = [
            trace.input(position, Spec(view.dtype, view.shape, view.strides))
            if view
            else symbols.argument(position, value)
            if symbolic and type(value) in (int, float)
            else value
            for position, (value, view) in enumerate(zip(call.args, call.views, strict=True))
        ]
        split = len(stand_ins) - len(call.names)
        with frontend.tracing():
            returned = function(*stand_ins[:split], **dict(zip(call.names, stand_ins[split:], strict=True)))
        values, rebuild = split_structure(returned)
        if not values or not all(isinstance(x, Traced) and x._trace is trace for x in values):
            raise Refusal(
                f"a function that returns {returned!r:.80}",
                "Return an array that is computed from the arguments, or a tuple, list or dict of them.",
            )
        if any(reference() is not None for reference in trace.literal_arrays):
            raise Refusal(*CLOSED_OVER)
    except Refusal as refusal:
        raise FuseError(f"Cannot fuse {refusal}{_users_line(refusal)}. {refusal.cure}") from None
    except InputError as error:
        raise InputError(f"Cannot fuse the call{_users_line(error)}. {error}") from None
    except Exception as error:
        raise FuseError(
            f"Cannot fuse the call{_users_line(error)}. It raised {type(error).__name__}: {error}"
        ) from error
    results = [Result(x._node, x._spec.dense()) for x in values]
    return Recording(trace.builder, trace.leaves, trace.scalars, results, rebuild)


def only(values: list[Any]) -> Any:
    return values[0]


def split_structure(returned: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    kind = type(returned)
    if kind is dict:
        keys = list(returned)
        return list(returned.values()), lambda values: dict(zip(keys, values, strict=True))
    if isinstance(returned, tuple | list):
        return list(returned), getattr(kind, "_make", list if kind is list else tuple)
    return [returned], only


def _users_line(error: BaseException) -> str:
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        if not file.startswith(_OWN_CODE) and str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            text = traceback.FrameSummary(file, line, "").line
            return f" at {file}:{line}" + (f" (`{text[:120]}`)" if text else "")
    return ""
