"""CuPy's private names. Tried with CuPy 14. Without them, `fuse` cannot take CuPy arrays."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


class _ExceptInReductions:
    """For `cupy.fuse`, cupy.sum and its like refuse keepdims. Otherwise they call the array's own method."""

    def __bool__(self) -> bool:
        caller = sys._getframe(1)
        in_cupy = str(caller.f_globals.get("__name__")).startswith("cupy.")
        return not (in_cupy and caller.f_code.co_name in ("sum", "prod", "amax", "amin", "any", "all"))


@contextlib.contextmanager
def fusing(history: Any) -> Iterator[None]:
    """Make CuPy believe that `cupy.fuse` is tracing into `history`, or, given None, that it is not."""
    import cupy

    state = vars(cupy._core._fusion_thread_local.thread_local)
    before = state.get("history"), state.get("is_new_fusing", False)
    state.update(history=history, is_new_fusing=history is not None and _ExceptInReductions())
    try:
        yield
    finally:
        state.update(history=before[0], is_new_fusing=before[1])
