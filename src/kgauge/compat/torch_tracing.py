"""The private names of torch and Triton that `ops=True` needs. Tried with torch 2.11 and 2.13, and Triton 3.6."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

LAUNCHERS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "triton.runtime.jit": ("JITFunction", lambda kernel: f"triton::{kernel.__name__}"),
    "triton.runtime.interpreter": ("InterpretedFunction", lambda kernel: f"triton::{kernel.fn.__name__}"),
    "torch._inductor.runtime.triton_heuristics": (
        "CachingAutotuner",
        lambda kernel: str(kernel.inductor_meta.get("kernel_name", "triton kernel")),
    ),
}
"""By module: the class whose `run` launches a kernel, and the operator's name. Without one, it has only a line."""

COMPILERS = (
    "torch/_dynamo/convert_frame.py",
    "torch/_inductor/compile_fx.py",
    "torch/_inductor/async_compile.py",
    "torch/_inductor/runtime/benchmarking.py",
    "torch/utils/cpp_extension.py",
    "triton/compiler/compiler.py:compile",
    "triton/runtime/build.py",
    "triton/runtime/jit.py:JITFunction._do_compile",
    "triton/runtime/autotuner.py:Autotuner._bench",
    "cupy/cuda/compiler.py",
    "jax/_src/compiler.py",
)
"""Files, or functions, that run only while something is compiled or tuned. Without one, that time reads as Python's."""

GENERATED = ("/torchinductor_", "<eval_with_key>")  # in the names of the files that torch.compile writes
MADE_LAUNCHER = "launcher"  # the function that Inductor makes, from text, to launch a kernel
BACKWARD_STEP = "autograd::engine::evaluate_function: "  # the operator around a node and the sums of its gradients
NVTX_BINDING = "_nvtx"  # in torch.cuda.nvtx. Without it, torch's ranges appear only if its first comes inside a trace


def module_call() -> Any:
    """The code whose first argument is the module that is running. Without it, no kernel has a module."""
    return getattr(getattr(sys.modules["torch"].nn.Module, "_call_impl", None), "__code__", None)


def build_flags() -> list[str]:
    """For C++ that is loaded into this torch. Its structs have another layout without NDEBUG."""
    torch = sys.modules["torch"]
    root, abi = Path(str(torch.__file__)).parent, int(torch.compiled_with_cxx11_abi())
    linking = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-ltorch_cpu", "-lc10"]
    return ["-std=c++20", "-DNDEBUG", f"-D_GLIBCXX_USE_CXX11_ABI={abi}", f"-I{root}/include", *linking]


def overload_named(name: str, overload: str | None) -> Any:
    """`torch.ops.aten.add.Tensor` for "aten::add" and "Tensor". None for what is no operator of the dispatcher's."""
    space, _, short = name.partition("::")
    if not (space.isidentifier() and short.isidentifier()):
        return None
    torch = sys.modules["torch"]
    packet = getattr(getattr(torch.ops, space), short, None)
    if overload is None and isinstance(packet, torch._ops.OpOverloadPacket):
        overload = next((name for name in ("default", "Tensor") if name in packet.overloads()), packet.overloads()[0])
    found = getattr(packet, overload or "default", None)
    return found if isinstance(found, torch._ops.OpOverload) else None


@functools.cache
def is_composite(operator: Any, device: str) -> bool:
    """Whether it only calls other operators, as `linear` and `to` do."""
    has = functools.partial(sys.modules["torch"]._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    try:
        return bool(has("CompositeImplicitAutograd") and not has(device.upper()))
    except RuntimeError:  # TorchScript's own operators are not the dispatcher's
        return True


def schema_of(operator: Any) -> Any:
    return operator._schema
