"""Puts a graph's operators into groups by the memory traffic that it saves, and the groups into an order.

torch's own calls keep theirs. A view belongs to no group: each that reads it takes it again, which costs nothing.
"""

import collections
import heapq
import itertools
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from kgauge.fusion.backend.nodes import base_of, count_of, is_static, is_write, name_of, sources_of, tensors_of
from kgauge.fusion.frontends.torch.tracer import REDUCING

_MAX_OPERATORS = 128
_MAX_CALLS_SPANNED = 8  # whatever a group reads stays in memory until it runs
_SMALL, _MAX_JOINED = 1 << 18, 16
_COSTLY = {"sin", "cos", "tan", "pow", "exp", "log", "erf", "tanh", "native_dropout"}


class Group:
    """Nodes that run as one step. One of torch's calls is a group by itself, which is not `fused`."""

    def __init__(self, node: Any, position: int, calls_before: int, *, fused: bool) -> None:
        self.nodes, self.fused = [node], fused
        self.position = position  # of its last node
        self.calls_before = calls_before  # torch's, before its first node
        self.reads: set[Group] = set()
        self.readers: set[Group] = set()


def grouped(nodes: Sequence[Any], fusible: Collection[Any]) -> list[Group]:
    """`nodes` are in the graph's order, and hold no view."""
    positions = {node: k for k, node in enumerate(nodes)}
    owners: dict[Any, Group] = {}
    users: dict[Any, list[Any]] = collections.defaultdict(list)
    calls = 0
    for node in nodes:
        group = owners[node] = Group(node, positions[node], calls, fused=node in fusible)
        sources = list(dict.fromkeys(sources_of(node)))
        earlier = users[base_of(node.args[0])] if is_write(node) else []  # they must read what it overwrites first
        for source in (owners[x] for x in (*sources, *earlier) if x in owners):
            group.reads.add(source)
            source.readers.add(group)
        calls += not group.fused and bool(tensors_of(node)) and node.target is not operator.getitem
        for partner in _partners(node, sources, owners, users) if group.fused else ():
            if (other := owners[partner]) is not group and (
                node.target is operator.getitem or _may_join(other, group, calls)
            ):
                group = _joined(other, group, owners)
        for source in sources if group.fused else ():
            users[source].append(node)
    _join_small_ones(owners)
    groups = list(dict.fromkeys(owners.values()))
    for group in groups:
        group.nodes.sort(key=positions.__getitem__)
    return _in_order(groups)


def _partners(
    node: Any, sources: Sequence[Any], owners: dict[Any, Group], users: dict[Any, list[Any]]
) -> Iterator[Any]:
    """What it reads, and what else reads the same, from the most bytes saved to the fewest."""
    largest = max(map(count_of, (node, *node.all_input_nodes)))
    for source in sorted(sources, key=lambda x: -count_of(x) * sum(t.element_size() for t in tensors_of(x))):
        is_broadcast = count_of(source) < largest and any(
            base_of(x) is source and (count_of(x) > count_of(source) or count_of(x) < count_of(node))
            for x in node.all_input_nodes
        )
        if source in owners and owners[source].fused:
            names = set(map(name_of, owners[source].nodes))
            if not (is_broadcast and names & _COSTLY) or names & REDUCING:  # else each element would compute it again
                yield source
        if tensors_of(source) and not is_broadcast:
            yield from reversed(users[source][-4:])


def _may_join(first: Group, second: Group, calls: int) -> bool:
    near = calls - min(first.calls_before, second.calls_before) <= _MAX_CALLS_SPANNED
    small = len(first.nodes) + len(second.nodes) <= _MAX_OPERATORS
    return near and small and not _lies_between(first, second) and not _lies_between(second, first)


def _lies_between(first: Group, second: Group) -> bool:
    """Whether some other group must run after the first and before the second."""
    after, before = _reached(first, second, "readers"), _reached(second, first, "reads")
    earliest = min((x.position for x in after if not x.fused), default=float("inf"))
    return bool(after & before) or any(not x.fused and x.position >= earliest for x in before)


def _reached(start: Group, skipped: Group, direction: str) -> set[Group]:
    """Up to torch's calls, which follow each other anyway."""
    found, pending = set[Group](), [start]
    while pending:
        fresh = getattr(pending.pop(), direction) - found - {skipped}
        found |= fresh
        pending += (x for x in fresh if x.fused)
    return found


def _joined(kept: Group, other: Group, owners: dict[Any, Group]) -> Group:
    kept.nodes += other.nodes
    kept.position, kept.calls_before = max(kept.position, other.position), min(kept.calls_before, other.calls_before)
    owners.update(dict.fromkeys(other.nodes, kept))
    for mine, theirs in (("reads", "readers"), ("readers", "reads")):
        for neighbour in getattr(other, mine):
            getattr(neighbour, theirs).discard(other)
            getattr(neighbour, theirs).add(kept)
            getattr(kept, mine).add(neighbour)
    kept.reads -= {kept, other}
    kept.readers -= {kept, other}
    return kept


def _join_small_ones(owners: dict[Any, Group]) -> None:
    """Those that read only the graph's inputs, such as casts of weights and counters, share their launches."""
    small = [
        group
        for group in dict.fromkeys(owners.values())
        if group.fused and not group.reads and len(group.nodes) <= _MAX_OPERATORS // _MAX_JOINED
        if all(is_static(x) and count_of(x) <= _SMALL for node in group.nodes for x in (node, *sources_of(node)))
    ]
    for start in range(0, len(small), _MAX_JOINED):
        for other in small[start + 1 : start + _MAX_JOINED]:
            position = small[start].position
            _joined(small[start], other, owners).position = position


def _in_order(groups: Sequence[Group]) -> list[Group]:
    """As near to the graph's own order as their dependencies allow."""
    for earlier, later in itertools.pairwise(sorted((x for x in groups if not x.fused), key=lambda x: x.position)):
        earlier.readers.add(later)
        later.reads.add(earlier)
    waiting, by_position = {group: len(group.reads) for group in groups}, {group.position: group for group in groups}
    ready, order = sorted(group.position for group in groups if not group.reads), []
    while ready:
        order.append(group := by_position[heapq.heappop(ready)])
        for reader in group.readers:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader.position)
    assert len(order) == len(groups), "groups depend on each other in a circle"
    return order
