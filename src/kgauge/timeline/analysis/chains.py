"""Finds chains of operators that hand their results to each other, as programs that can be run again.

A tensor is known by its storage and its layout. A chain stays within one module, so that one edit can replace it.
"""

import dataclasses
import functools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from kgauge.timeline.analysis.attribution import Attribution
from kgauge.timeline.analysis.intervals import pick
from kgauge.timeline.recorded import WORK, WRAPPER, Place

MAX_STEPS = 200


class TensorLayout(NamedTuple):
    dtype: str
    device: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Use(NamedTuple):
    """Stands for a tensor among a step's arguments: an input, or a result of an earlier step, by number."""

    value: int


class OnDevice(NamedTuple):
    kind: int


class ChainStep(NamedTuple):
    name: str
    overload: str
    arguments: tuple[Any, ...]  # nested tuples of numbers, Use and OnDevice
    results: int  # how many tensors it gives


class OperatorChain(NamedTuple):
    inputs: tuple[tuple[TensorLayout, bool], ...]  # and whether each gets a gradient
    steps: tuple[ChainStep, ...]
    outputs: tuple[int, ...]


@dataclasses.dataclass
class Repeats:
    """One chain at one set of shapes, and what all its runs took, with their backward passes."""

    chain: OperatorChain
    count: int = 0
    total_ns: float = 0.0


class ChainCandidate(NamedTuple):
    ops: tuple[str, ...]
    places: tuple[Place, ...]  # the first is where to make the change
    repeats: list[Repeats]


class _Arguments(NamedTuple):
    tree: tuple[Any, ...]  # each Use counts the tensors among these arguments
    tensors: tuple[tuple[TensorLayout, bool], ...]
    whole: bool  # nothing in it went unrecorded


@functools.lru_cache(maxsize=1 << 14)
def _parsed(text: str) -> _Arguments:
    tensors, unknown = [], []

    def tree(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(tree, value))
        if not isinstance(value, dict):
            return value
        if "strides" in value:
            shape, strides = tuple(value["shape"]), tuple(value["strides"])
            tensors.append(
                (TensorLayout(value["dtype"], value["device"], shape, strides, value["offset"]), "grad" in value)
            )
            return Use(len(tensors) - 1)
        if "device" not in value:
            unknown.append(value)
        return OnDevice(value.get("device", 0))

    return _Arguments(tree(json.loads(text or "[]")), tuple(tensors), not unknown)


def substituted(tree: Any, change: Callable[[Any], Any]) -> Any:
    return tuple(substituted(item, change) for item in tree) if type(tree) is tuple else change(tree)


@dataclasses.dataclass(eq=False)
class _Run:
    """A chain as it grows. It ends once an operator outside it has used one of its results."""

    scope: str
    members: list["_Call"] = dataclasses.field(default_factory=list)
    is_open: bool = True


@dataclasses.dataclass(eq=False)
class _Call:
    row: int
    step: ChainStep
    scope: str
    inputs: list["_Value"]
    outputs: list["_Value"] = dataclasses.field(default_factory=list)
    is_view: bool = False
    run: _Run | None = None


@dataclasses.dataclass(eq=False)
class _Value:
    layout: TensorLayout
    has_gradient: bool
    maker: _Call | None = None
    users: list[_Call] = dataclasses.field(default_factory=list)  # of it, or of a view of it

    @property
    def base(self) -> "_Value":
        value = self
        while value.maker is not None and value.maker.is_view:
            value = value.maker.inputs[0]
        return value

    @property
    def run(self) -> _Run | None:
        return None if (maker := self.base.maker) is None else maker.run


def _scopes(of: Attribution) -> list[str]:
    """By site. A module with one operator, such as an activation, counts as a part of the module around it."""
    rows, sites = of.operators.rows, of.operators.sites
    forward = rows[(rows["role"] == WORK) & ~rows["backward"]]
    doings: dict[str, set[tuple[Place, int]]] = defaultdict(set)
    for site, name in np.unique(np.stack([forward["site"], forward["name"]], axis=1), axis=0).tolist():
        doings[sites[site].module].add((sites[site].place, name))
    around = {site.module[:at] for site in sites for at, letter in enumerate(site.module) if letter == "."}
    parents = {
        module: max((other for other in doings if module.startswith(other + ".")), key=len, default="")
        for module, its_own in doings.items()
        if len(its_own) == 1 and module not in around
    }
    return [parents.get(site.module, site.module) for site in sites]


def _runs(of: Attribution, can_join: Callable[[OperatorChain], bool]) -> list[_Run]:
    operators, scopes = of.operators, _scopes(of)
    texts, storages, numbers = (
        operators.texts,
        operators.storages.tolist(),
        np.flatnonzero(operators.rows["role"] != WRAPPER),
    )
    columns = [
        "role",
        "backward",
        "site",
        "name",
        "overload",
        "inputs",
        "outputs",
        "inputs_at",
        "outputs_at",
        "output_count",
    ]
    held: dict[int, dict[TensorLayout, _Value]] = defaultdict(
        dict
    )  # by storage: the tensors that its present contents are
    runs: list[_Run] = []
    for row, fields in zip(numbers.tolist(), operators.rows[numbers][columns].tolist(), strict=True):
        role, backward, site, name, overload, inputs, outputs, inputs_at, outputs_at, output_count = fields
        given, results = _parsed(texts[inputs]), _parsed(texts[outputs]).tensors[:output_count]
        read, written = (
            storages[inputs_at : inputs_at + len(given.tensors)],
            storages[outputs_at : outputs_at + len(results)],
        )
        is_view = role != WORK and bool(written) and set(written) == set(read[:1]) and len(read) == 1
        call = _Call(
            row, ChainStep(texts[name], texts[overload], given.tree, len(results)), scopes[site], [], is_view=is_view
        )
        if not backward and len(read) == len(given.tensors) and (is_view or role == WORK):
            for storage, (layout, has_gradient) in zip(read, given.tensors, strict=True):
                if layout not in held[storage]:  # a view that was not recorded, whose contents must be in memory
                    for value in held[storage].values() if role == WORK else ():
                        _used_by(value, _Call(row, call.step, "", []))
                    held[storage][layout] = _Value(layout, has_gradient)
                call.inputs.append(held[storage][layout])
            if role == WORK:
                alone = OperatorChain(given.tensors, (call.step,), tuple(range(len(read), len(read) + len(results))))
                if given.whole and results and can_join(alone):
                    _join(call, runs)
                for value in call.inputs:
                    _used_by(value, call)
        for storage in written if not is_view else ():
            before = held.pop(storage, {})
            for value in before.values() if storage in read else ():
                for user in value.base.users:  # what read the old contents cannot be put off past this write
                    if user.run is not None and user.run is not call.run:
                        user.run.is_open = False
        for storage, (layout, has_gradient) in zip(written, results, strict=False) if call.inputs or call.run else ():
            held[storage][layout] = value = _Value(layout, has_gradient, call)
            call.outputs.append(value)
    return [run for run in runs if len(run.members) > 1]


def _used_by(value: _Value, call: _Call) -> None:
    value.base.users.append(call)
    if value.run is not None and value.run is not call.run:
        value.run.is_open = False


def _join(call: _Call, runs: list[_Run]) -> None:
    feeding = dict.fromkeys(value.run for value in call.inputs)
    joined = [run for run in feeding if run is not None and run.is_open and run.scope == call.scope]
    if not joined or sum(len(run.members) for run in joined) >= MAX_STEPS:
        runs.append(run := _Run(call.scope))
        joined = [run]
    for other in joined[1:]:
        joined[0].members += other.members
        for member in other.members:
            member.run = joined[0]
        other.members = []
    call.run = joined[0]
    call.run.members.append(call)


def _calls_of(run: _Run) -> list[_Call]:
    """Its members and the views that they read through, in the order in which they ran."""
    calls, pending = set(run.members), list(run.members)
    while pending:
        for value in pending.pop().inputs:
            maker = value.maker
            if maker and maker.is_view and maker not in calls and (value.run is run or maker.scope == run.scope):
                calls.add(maker)
                pending.append(maker)
    return sorted(calls, key=lambda call: call.row)


def _chain(calls: list[_Call], run: _Run, differentiated: bool) -> OperatorChain:
    made = [value for call in calls for value in call.outputs]
    inside = set(made)
    inputs = list(dict.fromkeys(value for call in calls for value in call.inputs if value not in inside))
    numbers = {value: number for number, value in enumerate([*inputs, *made])}

    def renumbered(call: _Call) -> ChainStep:
        arguments = substituted(
            call.step.arguments, lambda x: Use(numbers[call.inputs[x.value]]) if type(x) is Use else x
        )
        return call.step._replace(arguments=arguments)

    results = (value for call in calls if not call.is_view for value in call.outputs)
    outputs = [numbers[v] for v in results if not v.users or any(user.run is not run for user in v.users)]
    described = tuple((value.layout, value.has_gradient and differentiated) for value in inputs)
    return OperatorChain(described, tuple(map(renumbered, calls)), tuple(outputs))


def _times_ns(of: Attribution) -> tuple[list[float], list[float]]:
    """By operator: the time of its kernels, and that of the kernels of its backward pass."""
    rows, work = of.operators.rows, of.found.rows[of.is_work]
    lengths, primitives = work["end_ns"] - work["start_ns"], np.flatnonzero(rows["role"] != WRAPPER)
    own = of.nesting.nearest(rows["role"] != WRAPPER, of.op[of.is_work])
    forward_ns = pick(rows["forward_ns"], of.op[of.is_work])
    # The number that links a node to its operator may be that of the wrapper just around it.
    made_by = pick(primitives, np.searchsorted(np.maximum.accumulate(rows["end_ns"][primitives]), forward_ns), -1)
    forward, backward = (
        np.bincount(at + 1, lengths, len(rows) + 1)[1:] for at in (own, np.where(forward_ns, made_by, -1))
    )
    return forward.tolist(), backward.tolist()


def candidates(of: Attribution, can_join: Callable[[OperatorChain], bool]) -> list[ChainCandidate]:
    """The longest first. `can_join` is asked about one operator at a time."""
    (forward_ns, backward_ns), sites = _times_ns(of), of.operators.sites
    found: dict[object, tuple[ChainCandidate, dict[object, Repeats]]] = {}
    for run in _runs(of, can_join):
        calls = _calls_of(run)
        working = [(call, sites[of.operators.rows["site"][call.row]]) for call in calls if forward_ns[call.row]]
        if len(working) < 2:
            continue
        ops = tuple(call.step.name for call, _ in working)
        own_first = sorted(working, key=lambda pair: pair[1].module != run.scope)
        places = tuple(dict.fromkeys(site.place for _, site in own_first))
        chain = _chain(calls, run, any(backward_ns[call.row] for call in calls))
        by_shapes = found.setdefault((ops, places), (ChainCandidate(ops, places, []), {}))[1]
        # A number that changes from step to step, such as a learning rate, is still the same chain.
        steps = tuple(substituted(s.arguments, lambda x: float if type(x) is float else x) for s in chain.steps)
        repeats = by_shapes.setdefault((chain.inputs, steps, chain.outputs), Repeats(chain))
        repeats.count += 1
        repeats.total_ns += sum(forward_ns[call.row] + backward_ns[call.row] for call in calls)
    return sorted(_with_repeats(found), key=lambda candidate: -sum(r.total_ns for r in candidate.repeats))


def _with_repeats(found: dict[object, tuple[ChainCandidate, dict[object, Repeats]]]) -> Iterator[ChainCandidate]:
    for candidate, by_shapes in found.values():
        yield candidate._replace(repeats=sorted(by_shapes.values(), key=lambda repeats: -repeats.total_ns))
