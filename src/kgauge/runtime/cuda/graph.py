"""CUDA graphs that kgauge captures itself, and executable copies of any graph."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from kgauge.runtime.cuda import driver
from kgauge.runtime.cuda.context import PrimaryContext
from kgauge.runtime.platform import CapturedGraph


class GraphTemplate(CapturedGraph, Protocol):
    """What a capture on a GPU gives."""

    def instantiate(self, stream: int) -> CapturedGraph:
        """A new executable copy, uploaded on `stream`. It does not keep the graph's arrays alive."""


class Executable:
    def __init__(self, context: PrimaryContext, graph: Any, stream: int | None = None) -> None:
        api = self._api = driver.api()
        self._context = context
        frees = api.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH  # its own allocations
        self._handle = context.call("instantiate a graph", api.cuGraphInstantiate, graph, int(frees))
        weakref.finalize(self, api.cuGraphExecDestroy, self._handle).atexit = False
        if stream is not None:
            context.call("upload a graph", api.cuGraphUpload, self._handle, stream)

    def launch(self, stream: int) -> None:
        # In another device's context, the default stream would be that device's.
        self._context.call("launch a graph", self._api.cuGraphLaunch, self._handle, stream)


class CudaGraph:
    def __init__(self, context: PrimaryContext, work: Callable[[int], Any]) -> None:
        api, self._context = driver.api(), context
        with context.active():
            # The default stream cannot be captured.
            stream = driver.check(api.cuStreamCreate(api.CUstream_flags.CU_STREAM_NON_BLOCKING), "create a stream")
            try:
                mode = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
                driver.check(api.cuStreamBeginCapture(stream, mode), "begin a graph capture")
                try:
                    self._result = work(int(stream))
                except BaseException:
                    status, graph = api.cuStreamEndCapture(stream)
                    if not status:
                        api.cuGraphDestroy(graph)
                    raise
                self._graph = driver.check(api.cuStreamEndCapture(stream), "capture a graph")
            finally:
                api.cuStreamDestroy(stream)
        weakref.finalize(self, api.cuGraphDestroy, self._graph).atexit = False

    @functools.cached_property
    def _executable(self) -> Executable:
        return Executable(self._context, self._graph)

    def launch(self, stream: int) -> None:
        self._executable.launch(stream)

    def instantiate(self, stream: int) -> CapturedGraph:
        return Executable(self._context, self._graph, stream)
