"""A device's primary context, which kgauge shares with the caller's libraries."""

import contextlib
from collections.abc import Iterator
from typing import Any

from kgauge.runtime.cuda import driver


class PrimaryContext:
    def __init__(self, device: int) -> None:
        self._api = driver.api()
        self.handle = driver.check(self._api.cuDevicePrimaryCtxRetain(device), f"open cuda:{device}")

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make this the thread's context, and then restore the caller's."""
        if self._is_current():
            yield
            return
        driver.check(self._api.cuCtxPushCurrent(self.handle), "switch to the device's context")
        try:
            yield
        finally:
            self._api.cuCtxPopCurrent()

    @contextlib.contextmanager
    def beside_capture(self) -> Iterator[None]:
        """As `active`, for calls such as loading and freeing, which would otherwise spoil a graph capture."""
        relaxed = self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self.active():
            before = driver.check(self._api.cuThreadExchangeStreamCaptureMode(relaxed), "relax the capture mode")
            try:
                yield
            finally:
                self._api.cuThreadExchangeStreamCaptureMode(before)

    def call(self, doing: str, function: Any, *args: Any) -> Any:
        """Call a cuda-bindings function in this context, and unwrap its result."""
        if self._is_current():  # sampling makes thousands of calls, and a context manager costs more than most
            return driver.check(function(*args), doing)
        with self.active():
            return driver.check(function(*args), doing)

    def _is_current(self) -> bool:
        return int(self._api.cuCtxGetCurrent()[1] or 0) == int(self.handle)
