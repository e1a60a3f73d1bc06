"""torch's private names. Tried with torch 2.11 and 2.13. Each says what happens without it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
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


def default_store() -> Any:
    """The process group's key-value store. The distributed executor needs it."""
    import torch.distributed

    return torch.distributed.distributed_c10d._get_default_store()


def increment_versions(tensors: Sequence[Any]) -> None:
    """So that a backward pass that saved one of them notices. The public way checks its argument first."""
    import torch

    torch._C._increment_version(tensors)


def is_alias(first: Any, second: Any) -> bool:
    """Whether two tensors, which may be fake, share their storage. Fusing inside `torch.compile` needs it."""
    import torch

    return bool(torch._C._is_alias_of(first, second))


# Tracing below autograd. `fuse` cannot take tensors without these.


def dispatch_mode() -> Any:
    """The base of a mode that sees every ATen operator. Unlike torch's own, it does not load Dynamo."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):  # type: ignore[misc]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False

    return Mode


def no_torch_function() -> Any:
    """For a subclass's `__torch_function__`, so that its calls go straight to the dispatcher."""
    import torch

    return torch._C._disabled_torch_function_impl


def tensor_without_data(kind: type, shape: Any, strides: Any, offset: int, dtype: Any, device: Any) -> Any:
    import torch

    return torch.Tensor._make_wrapper_subclass(kind, shape, strides, offset, dtype=dtype, device=device)


def restride(tensor: Any, shape: Any, strides: Any, offset: int) -> None:
    import torch

    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        torch.Tensor.as_strided_(tensor, shape, strides, offset)


def pass_for_parameter(tensor: Any) -> None:
    tensor._is_param = True


def module_tensors(module: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Where a module keeps its parameters, its buffers and its submodules."""
    return module._parameters, module._buffers, module._modules


def schema_of(operator: Any) -> Any:
    return operator._schema


def decomposition_of(operator: Any) -> Callable[..., Any] | None:
    from torch._decomp import decomposition_table

    found: Callable[..., Any] | None = decomposition_table.get(operator)
    return found


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Without the caller's dispatch modes and saved-tensor hooks, and with autograd even inside a custom operator."""
    import torch
    from torch.utils._python_dispatch import _disable_current_modes

    hooks, keys = torch._C._autograd, torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        while found := hooks._top_saved_tensors_default_hooks(True):
            hooks._pop_saved_tensors_default_hooks()
            stack.callback(hooks._push_saved_tensors_default_hooks, *found)
        if not torch.is_inference_mode_enabled():
            for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
                stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def gradients_of(outputs: Sequence[Any], inputs: Sequence[Any], given: Sequence[Any]) -> Sequence[Any]:
    """`torch.autograd.grad` with the graph retained, in this thread and without autocast. That one loads SymPy."""
    import torch

    engine = torch.autograd.Variable._execution_engine
    with torch.autograd.set_multithreading_enabled(False), torch._C._DisableAutocast():
        found: Sequence[Any] = engine.run_backward(
            tuple(outputs), tuple(given), True, False, tuple(inputs), allow_unreachable=True, accumulate_grad=False
        )
    return found


def autograd_node_number(*, backward: bool) -> int | None:
    """That of the node which is running, or of the one that was made last."""
    import torch

    if not backward:
        return int(torch.autograd._get_sequence_nr()) - 1
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())
