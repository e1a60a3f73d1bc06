"""Launches one planned kernel, at the least cost to the host."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from kgauge.fusion.codegen.emit import SCALAR_BYTES
from kgauge.fusion.frontends.tracing import Constant
from kgauge.fusion.plan import Plan
from kgauge.runtime import observer
from kgauge.runtime.bounded import BoundedDict
from kgauge.runtime.compile.program import Program
from kgauge.runtime.dtypes import DType
from kgauge.runtime.platform import Function, Platform

Launch = Callable[..., None]
"""Takes the stream, each operand's address, and the packed scalars if the kernel has any."""

_SCALAR_CODES = {"b": {1: "?"}, "i": dict(zip((1, 2, 4, 8), "bhiq", strict=True)), "f": {4: "f", 8: "d"}}
_SCALAR_CODES["u"] = {size: code.upper() for size, code in _SCALAR_CODES["i"].items()}


class ScalarMisfit(Exception):
    """A scalar's value does not fit its parameter, so only tracing with that value tells what the library does."""


@functools.lru_cache(maxsize=256)
def load(platform: Platform, program: Program) -> Function:
    """A new shape usually means the same program, and this skips hashing its text."""
    return platform.load(program)


def make_launch(plan: Plan, platform: Platform, scalars: bytes = b"") -> Launch:
    """Given `scalars`, it is for a kernel of one part, and takes none."""
    head = plan._head_format.removesuffix(f"{len(scalars)}s") if scalars else plan._head_format
    launch = load(platform, plan._program).bind(plan._config, head, scalars + plan._tail)
    if plan._shape.tensor_maps:
        launch = _with_tensor_maps(launch, plan, platform)
    return launch


def make_observed_launch(plan: Plan, platform: Platform) -> Launch:
    """The slower way, through whatever watches launches."""
    function, head = load(platform, plan._program), struct.Struct("<" + plan._head_format)

    def launch(stream: int, *values: Any) -> None:
        arguments = [head.pack(*values) + plan._tail]
        observer.dispatch(observer.Launch(platform, plan._program, function, plan._config, arguments, stream))

    return _with_tensor_maps(launch, plan, platform)


def _with_tensor_maps(launch: Launch, plan: Plan, platform: Platform) -> Launch:
    # An allocator hands the same few addresses out again and again, so most maps are encoded once.
    encoded: BoundedDict[tuple[int, int], bytes] = BoundedDict(64)
    specs = dict(zip(plan._shape.staged, plan._shape.tensor_maps, strict=False))

    def encode(k: int, pointer: int) -> bytes:
        return encoded.put((k, pointer), platform.encode_tensor_map(specs[k]._replace(pointer=pointer)))

    def with_maps(stream: int, *values: Any) -> None:
        launch(stream, *[encoded.get((k, values[k])) or encode(k, values[k]) for k in specs], *values)

    return with_maps


def scalar_packer(
    types: Sequence[DType], getters: Sequence[Callable[[Sequence[Any]], Any]]
) -> Callable[[Sequence[Any]], bytes]:
    """Takes a call's arguments, and gives the kernel's `Scalars`."""
    pack = struct.Struct(
        "<" + "".join(f"{_SCALAR_CODES[t.kind][t.itemsize]}{SCALAR_BYTES - t.itemsize}x" for t in types)
    ).pack

    def packed(args: Sequence[Any]) -> bytes:
        try:
            return pack(*[get(args) for get in getters])
        except (struct.error, ArithmeticError, TypeError, ValueError):
            raise ScalarMisfit from None

    if all(isinstance(get, Constant) for get in getters):
        fixed = packed(())
        return lambda args: fixed
    return packed
