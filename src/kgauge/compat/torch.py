"""torch's private names. Tried with torch 2.11 and 2.13. Each says what happens without it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

DYNAMO = "torch._dynamo"
"""Nothing is being compiled while this module is not loaded. Asking torch itself would load it, which takes seconds."""


def is_stand_in(tensor: Any) -> bool:
    """Whether torch is tracing with this tensor. Under other class names, such a call is refused as a subclass's."""
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")


def mark_constant(function: Callable[..., Any]) -> None:
    """`torch.compiler.assume_constant_result` without importing torch. Without it, a fused call breaks the graph."""
    vars(function)["_dynamo_marked_constant"] = True


@functools.cache
def stream_reader() -> Callable[[int], int]:
    """Gives a device's current stream. The public way takes 2 µs more."""
    import torch

    return getattr(torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream)


def autocast_reader() -> Callable[[], bool]:
    """Says whether autocast is on for any device. The public way asks for each."""
    import torch

    return getattr(torch._C, "_is_any_autocast_enabled", lambda: any(map(torch.is_autocast_enabled, ("cpu", "cuda"))))


def dual_level_reader() -> Callable[[], int]:
    """Gives forward-mode autograd's level, or −1. Without it, every call is checked for dual tensors."""
    import torch

    return functools.partial(vars(torch.autograd.forward_ad).get, "_current_level", 0)


def direct_allocator() -> Callable[..., Any] | None:
    """What Inductor's wrappers call: it skips the dispatcher, and uses the current device. Else `empty_strided`."""
    return _guards("_empty_strided_cuda")


def likeness_check(tensors: Sequence[Any]) -> Callable[..., bool] | None:
    """Dynamo's check of types, shapes, strides, dtypes, devices and flags, in one call. Else Python reads them."""
    guards = _guards("TensorGuards")
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check if guards else None


def _guards(name: str) -> Callable[..., Any] | None:
    import torch

    return getattr(torch._C._dynamo.guards, name, None)


def is_alias(first: Any, second: Any) -> bool:
    """Whether two tensors, which may be fake, share their storage. The backend needs it."""
    import torch

    return bool(torch._C._is_alias_of(first, second))


def default_store() -> Any:
    """The process group's key-value store. The distributed executor needs it."""
    import torch.distributed

    return torch.distributed.distributed_c10d._get_default_store()
