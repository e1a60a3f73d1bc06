"""Asks the arrays' own library for a result's dtype and layout, by running the operation on miniatures."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from kgauge.fusion.frontends.frontend import Frontend, Spec
from kgauge.fusion.frontends.symbols import value_of
from kgauge.fusion.frontends.traced import Traced
from kgauge.fusion.ir.views import axis_order
from kgauge.runtime.arrays.nested import mapped
from kgauge.runtime.bounded import BoundedDict

_answers: BoundedDict[Hashable, Spec] = BoundedDict(4096)


@dataclasses.dataclass
class _Tiny:
    spec: Spec


def miniature(spec: Spec, extents: Sequence[int]) -> Spec:
    """The order of the strides, their zeros and their gaps are kept.

    `extents` become 2, 3 and so on, and the equal strides of such axes stay equal. Others become at most 2.
    """
    shape = tuple(2 + extents.index(n) if n in extents else min(n, 2) for n in spec.shape)
    strides, tied = [0] * len(shape), dict[int, int]()
    real_step = step = 1
    for axis in reversed(axis_order(spec.shape, spec.strides)):
        if stride := abs(spec.strides[axis]):
            gap = 2 if stride > real_step and shape[axis] > 1 else 1
            strides[axis] = tied.setdefault(stride, step * gap) if spec.shape[axis] in extents else step * gap
            if shape[axis] > 1:
                real_step, step = stride * spec.shape[axis], step * gap * shape[axis]
    return Spec(spec.dtype, shape, tuple(strides))


def telling_extents(specs: Sequence[Spec]) -> list[int]:
    """Where two axes have one stride, as those of a sliding window do, torch orders them by their extents."""
    steps = [[abs(s) for n, s in zip(x.shape, x.strides, strict=True) if n > 1 and s] for x in specs]
    has_ties = any(len(set(each)) < len(each) for each in steps)
    return sorted({n for x in specs for n in x.shape if n > 1}) if has_ties else []


def ask(
    frontend: Frontend,
    device: int,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    extents: Sequence[int] = (),
) -> Spec:
    """What `function` gives for miniatures of the traced arrays. The library's own errors come through."""
    values = mapped(
        (args, kwargs), lambda x: _Tiny(miniature(x._spec, extents)) if isinstance(x, Traced) else value_of(x)
    )
    key = (frontend, frontend.mode(), device, function, repr(values))
    if (known := _answers.get(key)) is not None:
        return known
    args, kwargs = mapped(values, lambda x: frontend.sample(x.spec, device) if isinstance(x, _Tiny) else x)
    return _answers.put(key, frontend.describe(frontend.run_on_samples(function, args, kwargs, device)))
