"""Launching on the GPU. It goes through ctypes, which costs the host less than building cuda-bindings objects."""

import ctypes
import re
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

from kgauge.runtime.bounded import once
from kgauge.runtime.compile.cache import Artifact
from kgauge.runtime.compile.cubin import compile_cubin
from kgauge.runtime.compile.program import Program
from kgauge.runtime.compile.signature import parse_signature
from kgauge.runtime.cuda import driver
from kgauge.runtime.cuda.context import PrimaryContext
from kgauge.runtime.platform import Dim3, Function, LaunchConfig

# CUlaunchConfig, split around its stream and padded to 64 bytes; and CUlaunchAttribute.
_BEFORE_STREAM, _AFTER_STREAM, _ATTRIBUTE = struct.Struct("<7I4x"), struct.Struct("<QI12x"), struct.Struct("<I4x3I52x")
_CONFIG_FORMAT, _CONFIG_BYTES = "<32sQ24s", 64
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
_WRONG_CONTEXT = (201, 400)  # CUDA_ERROR_INVALID_CONTEXT, CUDA_ERROR_INVALID_HANDLE
_C_KERNEL = re.compile(r'^extern "C" __global__ void (\w+)\(', re.MULTILINE)
MAX_STRUCT_BYTES = 4096


class _Scratch(threading.local):
    """One buffer for each thread, since ctypes releases the GIL during a launch."""

    def __init__(self) -> None:
        memory = bytearray(_CONFIG_BYTES + MAX_STRUCT_BYTES)
        self.pin = ctypes.c_char.from_buffer(memory)
        self.table = ctypes.c_void_p(ctypes.addressof(self.pin) + _CONFIG_BYTES)
        self.parts = memory, ctypes.byref(self.pin), ctypes.byref(self.table)


_scratch = _Scratch()


@once
def _attributes(cluster: Dim3 | None, pdl: bool) -> tuple[Any, int]:
    rows = [_ATTRIBUTE.pack(_CLUSTER_DIMENSION, *cluster)] if cluster else []
    rows += [_ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0)] if pdl else []
    return ctypes.create_string_buffer(b"".join(rows)), len(rows)


def compile_shared(program: Program, arch: str) -> Artifact:
    """The C kernels of one text have the same machine code, so it is compiled once, under the first one's name."""
    names = [] if program.describe else _C_KERNEL.findall(program.source)
    if program.name not in names:
        return compile_cubin(program, arch)
    code, notes = compile_cubin(program._replace(name=names[0]), arch)
    return Artifact(code, notes | {"symbol": program.name})


@once
def _module(context: PrimaryContext, key: str, code: bytes) -> Any:
    """It is never unloaded: a graph that the user captured may launch it at any later time."""
    return driver.check(driver.api().cuModuleLoadData(code), "load a kernel")


class CudaFunction(Function):
    def __init__(self, context: PrimaryContext, name: str, artifact: Artifact) -> None:
        api = driver.api()
        self._context, self._name = context, name
        with context.beside_capture():
            module = _module(context, artifact.notes["key"], artifact.code)
            symbol = artifact.notes["symbol"].encode()
            self.handle = driver.check(api.cuModuleGetFunction(module, symbol), f"find kernel {name}")
        self.parameters = parse_signature(artifact.notes["signature"])
        self._pointer = ctypes.c_void_p(int(self.handle))
        self._launch: Any = driver.library().cuLaunchKernelEx  # type: ignore[union-attr]
        self._shared_limit = 0
        self._lock = threading.Lock()

    def launch(self, config: LaunchConfig, arguments: Sequence[bytes], stream: int) -> None:
        before, after = self._config_bytes(config)
        packed = struct.pack(_CONFIG_FORMAT, before, stream, after)
        table = (ctypes.c_char_p * len(arguments))(*arguments) if arguments else None
        if status := self._launch(packed, self._pointer, table, None):
            self._recover(status, packed, table)

    def bind(self, config: LaunchConfig, head_format: str, tail: bytes) -> Callable[..., None]:
        before, after = self._config_bytes(config)
        pack_into = struct.Struct(f"{_CONFIG_FORMAT}{head_format}{len(tail)}s").pack_into
        launch_kernel, pointer, recover, scratch = self._launch, self._pointer, self._recover, _scratch

        def launch(stream: int, *values: Any) -> None:
            memory, packed, table = scratch.parts
            pack_into(memory, 0, before, stream, after, *values, tail)
            if status := launch_kernel(packed, pointer, table, None):
                recover(status, packed, table)

        return launch

    def attribute(self, name: str) -> int:
        """A CU_FUNC_ATTRIBUTE, such as "NUM_REGS"."""
        api = driver.api()
        which = getattr(api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        return int(self._context.call(f"read {name}", api.cuFuncGetAttribute, which, self.handle))

    def _config_bytes(self, config: LaunchConfig) -> tuple[bytes, bytes]:
        if config.shared_bytes > self._shared_limit:
            self._allow_shared(config.shared_bytes)
        attributes, count = _attributes(config.cluster, config.pdl)
        before = _BEFORE_STREAM.pack(*config.grid, *config.block, config.shared_bytes)
        return before, _AFTER_STREAM.pack(ctypes.addressof(attributes), count)

    def _allow_shared(self, nbytes: int) -> None:
        api = driver.api()
        which = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self._lock:
            self._shared_limit = self.attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES")
            if nbytes > self._shared_limit:
                doing = f"give kernel {self._name} {nbytes} bytes of dynamic shared memory"
                self._context.call(doing, api.cuFuncSetAttribute, self.handle, which, nbytes)
                self._shared_limit = nbytes

    def _recover(self, status: int, packed: Any, table: Any) -> None:
        # The thread has no context yet, or another device's. Finding that out only on failure keeps launches quick.
        if status in _WRONG_CONTEXT:
            with self._context.active():
                status = self._launch(packed, self._pointer, table, None)
        if status:
            raise driver.error_for(status, f"launch kernel {self._name}")
