"""An array while a function is traced: a view of a storage, as in the libraries, so that aliases see each other's writes."""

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
