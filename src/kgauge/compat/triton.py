"""Triton's private names. Tried with Triton 3.4, 3.5, 3.6 and 3.9. Each says what happens without it."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def compiling_through(mode: Any) -> Iterator[bool]:
    """Hand this thread's compilations to `mode`. It gives False before Triton 3.5, and configs then compile in turn."""
    try:
        from triton.runtime._async_compile import active_mode
    except ImportError:
        yield False
        return
    token = active_mode.set(mode)
    try:
        yield True
    finally:
        active_mode.reset(token)
