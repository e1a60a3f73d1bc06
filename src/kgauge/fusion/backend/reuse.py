"""Finds the buffers that a fused region reads last, so that its results can take their place."""

import collections
import operator
from collections.abc import Collection, Sequence
from typing import Any

from kgauge.fusion.backend.grouping import Group
from kgauge.fusion.backend.nodes import is_write, name_of, sources_of

# These give new memory, and keep no hold on what they read. Of other calls, a schema's word is not enough.
_UNSHARING = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward", "sym_size", "sym_stride"}


def spare_buffers(groups: Sequence[Group], late: Collection[Any]) -> dict[Group, set[Any]]:
    """`groups` are in the order in which they run, and the `late` nodes follow them all."""
    own: set[Any] = set()
    last_readers: dict[Any, Group] = {}
    for group in groups:
        sources = {source for node in group.nodes for source in sources_of(node)} - {*group.nodes}
        last_readers |= dict.fromkeys(sources, group)
        if group.fused or _shares_nothing(group.nodes[0]):
            own |= {*group.nodes}
        else:
            own -= sources
    own -= {source for node in late for source in sources_of(node)}
    spare: dict[Group, set[Any]] = collections.defaultdict(set)
    for node in own & last_readers.keys():
        spare[last_readers[node]].add(node)
    return spare


def _shares_nothing(node: Any) -> bool:
    if node.target is operator.getitem:
        return _shares_nothing(node.args[0])
    return getattr(node.target, "namespace", None) == "aten" and name_of(node) in _UNSHARING and not is_write(node)
