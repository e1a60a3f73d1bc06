"""Puts random number generators back, so that calls which kgauge adds do not change what a seeded program computes."""

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

from kgauge.compat import cupy_random
from kgauge.runtime.arrays.nested import leaves


class RandomState:
    """The default generators of Python, NumPy and torch, and the generators among `arguments`."""

    def __init__(self, arguments: Any = ()) -> None:
        self._undo: list[Callable[[], Any]] = [functools.partial(random.setstate, random.getstate())]
        numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
        if numpy:
            self._undo.append(functools.partial(numpy.set_state, numpy.get_state(legacy=False)))
        self._on_gpus = len(torch.cuda.default_generators) if torch else 0
        defaults = [torch.default_generator, *torch.cuda.default_generators] if torch else []
        for value in (*defaults, *(leaf for _, leaf in leaves(arguments))):
            if (torch and isinstance(value, torch.Generator)) or (numpy and isinstance(value, numpy.RandomState)):
                self._undo.append(functools.partial(value.set_state, value.get_state()))
            elif numpy and isinstance(value, numpy.Generator):
                self._undo.append(functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state))
            elif type(value) is random.Random:
                self._undo.append(functools.partial(value.setstate, value.getstate()))

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        if torch := sys.modules.get("torch"):
            for generator in torch.cuda.default_generators[self._on_gpus :]:  # torch has started CUDA meanwhile
                generator.manual_seed(generator.initial_seed())


@contextlib.contextmanager
def random_state_kept(arguments: Any = ()) -> Iterator[None]:
    """CuPy's generators cannot be read, so they are set aside."""
    state, table = RandomState(arguments), cupy_random.default_generators()
    aside = dict(table)
    table.clear()
    try:
        yield
    finally:
        table.update(aside)
        state.restore()
