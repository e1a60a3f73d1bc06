"""CUDA graphs that kgauge captures itself."""

import weakref
from collections.abc import Callable
from typing import Any

from kgauge.runtime.cuda import driver
from kgauge.runtime.cuda.context import PrimaryContext


class CudaGraph:
    def __init__(self, context: PrimaryContext, work: Callable[[int], Any]) -> None:
        api = self._api = driver.api()
        self._context = context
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
                graph = driver.check(api.cuStreamEndCapture(stream), "capture a graph")
            finally:
                api.cuStreamDestroy(stream)
            try:
                self._executable = driver.check(api.cuGraphInstantiate(graph, 0), "instantiate a graph")
            finally:
                api.cuGraphDestroy(graph)
        weakref.finalize(self, api.cuGraphExecDestroy, self._executable).atexit = False

    def launch(self, stream: int) -> None:
        if self._api.cuGraphLaunch(self._executable, stream)[0]:  # perhaps for want of a context
            self._context.call("launch a graph", self._api.cuGraphLaunch, self._executable, stream)
