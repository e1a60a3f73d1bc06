"""torch tensors: CUDA ones run on the GPU, and CPU ones on `sim`."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from kgauge.compat import torch as compat
from kgauge.errors import InputError
from kgauge.runtime.arrays.libraries import ArrayLibrary, graph_pools
from kgauge.runtime.arrays.view import ArrayView
from kgauge.runtime.bounded import once
from kgauge.runtime.cuda import driver
from kgauge.runtime.cuda.graph import Executable
from kgauge.runtime.device import HOST
from kgauge.runtime.dtypes import DType, dtype_named
from kgauge.runtime.platform import CapturedGraph, Platform


@functools.cache
def from_torch_dtype(dtype: Any) -> DType:
    return dtype_named(str(dtype).removeprefix("torch."), dtype.itemsize)


def to_torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.name)


def torch_device(device: int) -> Any:
    return torch.device("cpu") if device == HOST else torch.device("cuda", device)


class TorchLibrary(ArrayLibrary):
    name = "torch"

    def owns(self, kind: type) -> bool:
        return issubclass(kind, torch.Tensor)

    def view(self, array: Any, stream: int | None = None) -> ArrayView:
        if not (array.is_cuda or array.is_cpu) or array.layout != torch.strided or array.is_nested:
            raise InputError(f"A kernel cannot read a {array.layout} tensor on {array.device}. Pass a dense CUDA one.")
        if array.is_neg() or array.is_conj():
            raise InputError("A tensor is a lazily negated view. Call resolve_neg() and resolve_conj() on it first.")
        try:
            pointer = array.data_ptr()
        except RuntimeError as error:
            raise InputError(f"A {type(array).__name__} has no memory that a kernel could read: {error}") from error
        dtype, device = from_torch_dtype(array.dtype), array.get_device() if array.is_cuda else HOST
        if not pointer and array.numel():
            raise InputError(f"A {type(array).__name__} has no memory of its own. Pass the tensor that it wraps.")
        return ArrayView(pointer, tuple(array.shape), array.stride(), dtype, device, False, array)

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, device: int) -> Any:
        return torch.empty_strided(shape, strides, dtype=to_torch_dtype(dtype), device=torch_device(device))

    def current_stream(self, device: int) -> int | None:
        if device == HOST or not torch.cuda.is_initialized():
            return None
        return int(compat.stream_reader()(device))

    def use_stream(self, stream: int, device: int) -> contextlib.AbstractContextManager[Any]:
        if device == HOST or not torch.cuda.is_available():
            return contextlib.nullcontext()
        chosen = torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)
        return torch.cuda.stream(chosen)  # type: ignore[no-any-return]

    def capture(self, work: Callable[[], Any], platform: Platform) -> CapturedGraph:
        if platform.device == HOST or not torch.cuda.is_available():
            return super().capture(work, platform)
        return _TorchGraph(work, platform)

    def synchronize(self, value: Any) -> None:
        if value.is_cuda:
            torch.cuda.synchronize(value.device)


@once
def _capture_stream(device: int) -> Any:
    # One for all captures, since cuBLAS keeps a workspace for each stream that it has seen.
    return torch.cuda.Stream(device)


class _TorchGraph:
    """torch's own graph, since only that reserves the memory of temporaries and advances random seeds."""

    def __init__(self, work: Callable[[], Any], platform: Any) -> None:
        device, pools = platform.device, graph_pools.get()
        self._device, self._context = device, platform.context
        self._graph = torch.cuda.CUDAGraph() if pools is None else torch.cuda.CUDAGraph(keep_graph=True)
        first = pools and pools.get("torch")
        # A capture can use only fresh memory and cannot free the cache, where the pools of dead graphs pile up.
        # Emptying it is slow, so that waits until it holds a good part of the card.
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if idle > 1 << 30 and idle > torch.cuda.mem_get_info(device)[0] // 2:
            torch.cuda.empty_cache()
        with torch.cuda.device(device), torch.cuda.stream(_capture_stream(device)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            self._graph.capture_begin(pool=first.pool() if first else None, capture_error_mode="relaxed")
            try:
                self._result = work()
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    self._end_capture()
                raise
            self._end_capture()
        if pools is not None:
            pools.setdefault("torch", self._graph)  # a pool lasts only as long as one of its graphs

    def _end_capture(self) -> None:
        try:
            self._graph.capture_end()
        except RuntimeError:
            # torch has stopped before releasing its generators and its allocator, which then refuse all work.
            # It is given an empty capture to finish with.
            api, stream = driver.api(), _capture_stream(self._device).cuda_stream
            api.cuStreamBeginCapture(stream, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            with contextlib.suppress(RuntimeError):
                self._graph.capture_end()
            raise

    def instantiate(self, stream: int) -> CapturedGraph:
        return Executable(self._context, driver.api().CUgraph(self._graph.raw_cuda_graph()), stream)

    def launch(self, stream: int) -> None:
        if stream == compat.stream_reader()(self._device):
            self._graph.replay()
        else:
            with LIBRARY.use_stream(stream, self._device):
                self._graph.replay()


LIBRARY = TorchLibrary()
