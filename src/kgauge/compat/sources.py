"""What Triton and CuPy compiled a cubin from. Neither lists its kernels, so the garbage collector finds them.

Tried with Triton 3.6 and CuPy 14.2. Without Triton's PTX, a helper such as `tl.sum` is charged to its own line in
Triton's library. Without CuPy's code, a line has a number and no text.
"""

import gc
import sys


def triton_ptx(cubin: bytes) -> str | None:
    """Its comments say where each helper was called, and the copy inside the cubin has none."""
    if (kind := getattr(sys.modules.get("triton.compiler"), "CompiledKernel", None)) is None:
        return None
    stages = (getattr(kernel, "asm", {}) for kernel in gc.get_referrers(kind) if type(kernel) is kind)
    return next((asm.get("ptx") for asm in stages if asm.get("cubin") == cubin), None)


def cupy_code(name: str) -> str | None:
    """CuPy compiles a temporary file, and deletes it. None unless just one text has a kernel of this name."""
    if (cupy := sys.modules.get("cupy")) is None:
        return None
    texts = {each.code for each in gc.get_objects() if type(each) is cupy.RawKernel and each.name == name}
    return texts.pop() if len(texts) == 1 else None
