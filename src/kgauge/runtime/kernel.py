"""`Kernel`: a user's own CUDA C++."""

import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kgauge.errors import InputError
from kgauge.runtime import observer
from kgauge.runtime.arguments import pack_arguments
from kgauge.runtime.arrays.libraries import current_stream, library_of, stream_handle
from kgauge.runtime.arrays.view import common_device
from kgauge.runtime.compile.cubin import compile_ptx
from kgauge.runtime.compile.program import Program
from kgauge.runtime.device import HOST
from kgauge.runtime.platform import Buffer, Dim3, Function, LaunchConfig, Platform
from kgauge.runtime.registry import platform_on
from kgauge.runtime.selection import default_platform
from kgauge.runtime.tensor_maps import TensorMap

Extents = int | Sequence[int]
_KERNEL_NAME = re.compile(r"[A-Za-z_:][\w:]*(<[\w:<>,*+\- ]*>)?", re.ASCII)


class Kernel:
    """The `__global__` function `name` in `source`. It is compiled on first use, for the arrays' platform.

    `name` may have a namespace and template arguments. `defines` become `-D` flags. `options` go to NVRTC.
    `arch`, such as "sm_90a", replaces the device's own.
    """

    def __init__(
        self,
        source: str,
        name: str,
        *,
        defines: Mapping[str, object] | None = None,
        include_dirs: Iterable[str | os.PathLike[str]] = (),
        options: Iterable[str] = (),
        arch: str | None = None,
    ) -> None:
        if not isinstance(source, str) or "\0" in source:
            raise InputError("A kernel's source must be CUDA C++ text. For a file, pass Path(...).read_text().")
        if not isinstance(name, str) or not _KERNEL_NAME.fullmatch(name):
            raise InputError(f'{name!r} is not a kernel\'s name. Use one like "scale" or "ns::scale<float>".')
        if isinstance(include_dirs, str) or isinstance(options, str):
            raise InputError("include_dirs and options are lists of strings, not one string.")
        if arch is not None and not re.fullmatch(r"sm_\d{2,3}[af]?", arch):
            raise InputError(f'Unknown arch {arch!r}. Use one like "sm_90" or "sm_90a".')
        directories = tuple(os.path.abspath(path) for path in include_dirs)
        self._program = Program(source, name, _define_pairs(defines or {}), directories, tuple(options), arch)
        self._functions: dict[int, Function] = {}

    @property
    def name(self) -> str:
        return self._program.name

    @property
    def source(self) -> str:
        return self._program.source

    @property
    def defines(self) -> dict[str, str]:
        return dict(self._program.defines)

    def with_defines(self, defines: Mapping[str, object]) -> "Kernel":
        """The same kernel with these defines added or replaced."""
        old = self._program
        merged = {**self.defines, **defines}
        return Kernel(
            old.source, old.name, defines=merged, include_dirs=old.include_dirs, options=old.options, arch=old.arch
        )

    def compile(self, *args: Any) -> "Kernel":
        """Compile and load now, for the platform that a launch with `args` would use."""
        self._function_on(_platform_of(args))
        return self

    def ptx(self, arch: str | None = None) -> str:
        """The PTX that NVRTC gives. With an `arch`, here or in the constructor, it needs no GPU."""
        return compile_ptx(self._program, arch or self._program.arch or default_platform().info.arch)

    def launch(
        self,
        grid: Extents,
        block: Extents,
        *args: Any,
        shared_bytes: int = 0,
        stream: Any = None,
        cluster: Extents | None = None,
        pdl: bool = False,
    ) -> None:
        """Queue the kernel on `stream`, or on the caller's current stream. A grid with no blocks does nothing."""
        platform = _platform_of(args)
        clusters = None if cluster is None else _dim3("cluster", cluster)
        config = LaunchConfig(_dim3("grid", grid), _dim3("block", block), operator.index(shared_bytes), clusters, pdl)
        function = self._function_on(platform)
        libraries = [library_of(arg) for arg in args]
        arrays = [arg._array if isinstance(arg, TensorMap) else arg for arg in args]
        handle = current_stream(platform.device, arrays) if stream is None else stream_handle(stream)
        consumer = None if platform.device == HOST else handle
        values = [lib.view(arg, consumer) if lib else arg for lib, arg in zip(libraries, args, strict=True)]
        arguments = pack_arguments(self.name, function.parameters, values, platform)
        if min(config.grid) == 0:
            return
        config.check(platform.info)
        # Arrays of two libraries may each have work queued on their own library's stream.
        streams = {lib.current_stream(platform.device) for lib in set(libraries) if lib} if stream is None else set()
        others = [other for other in streams if other is not None and other != handle]
        for other in others:
            platform.order(other, handle)
        observer.dispatch(observer.Launch(platform, self._program, function, config, arguments, handle))
        for other in others:
            platform.order(handle, other)

    def _function_on(self, platform: Platform) -> Function:
        if platform.device not in self._functions:
            self._functions[platform.device] = platform.load(self._program)
        return self._functions[platform.device]

    def __getstate__(self) -> dict[str, Any]:
        return {"_program": self._program, "_functions": {}}

    def __repr__(self) -> str:
        return f"Kernel({self.name!r}, defines={self.defines})"


def _platform_of(args: Sequence[Any]) -> Platform:
    views = [library.view(arg) for arg in args if (library := library_of(arg))]
    views += [arg._view for arg in args if isinstance(arg, TensorMap)]
    if views:
        return platform_on(common_device(views))
    devices = [arg.device for arg in args if isinstance(arg, Buffer)]
    return platform_on(max(devices, default=HOST)) if devices else default_platform()


def _dim3(what: str, extents: Extents) -> Dim3:
    try:
        given = [operator.index(n) for n in (extents if isinstance(extents, Sequence) else [extents])]
    except TypeError:
        given = []
    if not 1 <= len(given) <= 3:
        raise InputError(f"The {what} must be an integer, or one to three of them, but is {extents!r}.")
    x, y, z = (*given, 1, 1)[:3]
    return x, y, z


def _define_pairs(defines: Mapping[str, object]) -> tuple[tuple[str, str], ...]:
    pairs = []
    for name, value in defines.items():
        text = str(int(value)) if isinstance(value, bool) else "" if value is None else str(value)
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()) or re.search(r"[\n\r\0]", text):
            raise InputError(f"Cannot define {name!r} as {value!r}. A define is an identifier and one line of text.")
        pairs.append((name, text))
    return tuple(sorted(pairs))
