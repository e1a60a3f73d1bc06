"""A user's callable as work on a device: where it runs, when it is done, and how to record it into a graph."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from kgauge.errors import InputError, MeasureError
from kgauge.runtime.arrays.libraries import ArrayLibrary, gpu_libraries
from kgauge.runtime.arrays.nested import leaves
from kgauge.runtime.arrays.view import is_jax
from kgauge.runtime.platform import CapturedGraph, Platform
from kgauge.runtime.registry import platform_on


def bind(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Callable[[], Any]:
    if not callable(fn):
        raise InputError(f"Cannot time a {type(fn).__name__}. Pass the function itself, not what it returns.")
    check_arguments(args, kwargs)
    return functools.partial(fn, *args, **(kwargs or {}))


def check_arguments(args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> None:
    if not isinstance(args, tuple | list):
        raise InputError(f"args must be a tuple, not a {type(args).__name__}. Write args=(x,).")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise InputError(f"kwargs must be a dict, not a {type(kwargs).__name__}.")


def _pending(result: Any) -> list[Any]:
    trees = sys.modules.get("jax.tree_util")  # only JAX can look inside the classes that are registered with it
    return [x for _, leaf in leaves(result) for x in (trees.tree_leaves(leaf) if trees else [leaf]) if is_jax(x)]


def dispatches_later(result: Any) -> bool:
    """Whether `result` is JAX's, which queues work from its own thread and on its own stream."""
    return bool(_pending(result))


def settle(result: Any) -> None:
    """Wait for work that synchronising the device would miss, because it may not be queued yet."""
    for array in _pending(result):
        array.block_until_ready()


def finished(platform: Platform, work: Callable[[], Any]) -> Any:
    """Call `work`, and wait until it is done, on whichever GPU."""
    settle(result := work())
    wait_for_all(platform)
    return result


def wait_for_all(platform: Platform) -> None:
    platform.synchronize()
    for device in platform.other_devices():
        platform_on(device).synchronize()


def capturing_libraries(platform: Platform, arrays: Iterable[Any]) -> list[ArrayLibrary]:
    """The libraries whose current stream can be switched to one that is being captured."""
    return [library for library in gpu_libraries(arrays) if library.current_stream(platform.device) is not None]


def capture(work: Callable[[int], Any], platform: Platform, libraries: Sequence[ArrayLibrary]) -> CapturedGraph:
    """Record `work(stream)`, with `stream` current in all of `libraries`. The first one owns the graph."""
    if not libraries:
        return platform.capture(work)
    owner, *others = libraries

    def on_the_owners_stream() -> Any:
        stream = owner.current_stream(platform.device) or 0
        with contextlib.ExitStack() as stack:
            for library in others:
                stack.enter_context(library.use_stream(stream, platform.device))
            return work(stream)

    try:
        return owner.capture(on_the_owners_stream, platform)
    except Exception as error:
        raise cannot_capture(f"{type(error).__name__}: {error}".splitlines()[0]) from error


def cannot_capture(cause: str) -> MeasureError:
    return MeasureError(f'Cannot capture the callable into a graph: {cause}. Use mode="loop", or Worker.run.')


def in_turn(*steps: Callable[[], Any] | None) -> Callable[[], Any] | None:
    given = [step for step in steps if step is not None]
    return (lambda: [step() for step in given]) if given else None
