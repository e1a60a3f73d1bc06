"""An array during a trace. As in the libraries it is a view of a storage, so that aliases see each other's writes."""

from typing import Any

from kgauge.fusion.frontends.frontend import Spec

UNKNOWN_OPERATION = "It is not an operation that fuse knows. Do it outside the fused function."


class Storage:
    """Memory that views share. `node` is what it holds now."""

    def __init__(self, serial: int, node: int, spec: Spec, argument: int | None = None) -> None:
        self.serial, self.node, self.spec, self.argument = serial, node, spec, argument
        self.writes = 0


class Traced:
    def __init__(self, trace: Any, storage: Storage, spec: Spec, offset: int = 0) -> None:
        self._trace = trace  # the Tracer that made it
        self._storage, self._spec, self._offset = storage, spec, offset
        self._is_number = False  # whether its library treats it as it treats a Python number

    def __repr__(self) -> str:
        return f"<an array being traced: {self._spec.dtype}{list(self._spec.shape)}>"


def is_stand_in(value: Any) -> bool:
    """Whether a function that is being traced has this in an array's place."""
    return issubclass(type(value), Traced) or hasattr(type(value), "_maker")
