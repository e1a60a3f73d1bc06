"""CuPy's private names. Tried with CuPy 14. Without them, `fuse` cannot take CuPy arrays."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def fusing(history: Any) -> Iterator[None]:
    """Make CuPy believe that `cupy.fuse` is tracing into `history`, or, given None, that it is not."""
    import cupy

    state = vars(cupy._core._fusion_thread_local.thread_local)
    before = state.get("history"), state.get("is_new_fusing", False)
    state.update(history=history, is_new_fusing=history is not None)
    try:
        yield
    finally:
        state.update(history=before[0], is_new_fusing=before[1])
