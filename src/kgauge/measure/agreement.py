"""Whether callables give the baseline's result, each starting from the same inputs."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kgauge.errors import InputError
from kgauge.measure.work import bind, settle, visible_arrays
from kgauge.runtime.arrays.libraries import library_of
from kgauge.runtime.arrays.view import is_jax
from kgauge.runtime.platform import Platform
from kgauge.verify.snapshots import Snapshot, clone
from kgauge.verify.tolerances import Check, Close

_VALUES = (numbers.Number, np.generic, str, bytes, tuple, list, dict)


class Agreement:
    """A callable's outcome is what it returns or, if that is no value, the arrays of `args` that it writes.

    The arrays in `args` are as before after every call.
    """

    def __init__(
        self,
        baseline: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        check: Check,
        setup: Callable[[], Any] | None,
        platform: Platform,
    ) -> None:
        self._baseline, self._args, self._kwargs = baseline, args, kwargs
        self._check, self._setup, self._platform = check, setup, platform
        if setup:
            setup()
        platform.synchronize()
        self._inputs = Snapshot(visible_arrays((args, kwargs)))
        self._outputs: list[Any] = []
        self._expected = self._outcome(baseline, first=True)
        if self._expected is None:
            raise InputError(
                "There is nothing to check: the baseline returns no value and changes no array in args. "
                "Return its result, or pass its output array in args."
            )

    def difference(self, fn: Callable[..., Any]) -> str | None:
        """How the outcome of `fn` differs from the baseline's, in words. None if it passes the check."""
        if (found := self._compared(fn)) and self._compared(self._baseline):
            return f"{found}; but the baseline does not repeat its own result either"
        return found

    def _compared(self, fn: Callable[..., Any]) -> str | None:
        outcome = self._outcome(fn)
        if outcome is None:
            return "it returns no value and changes no array"
        if isinstance(self._check, Close):
            return self._check.difference(outcome, self._expected)
        try:
            passed = self._check(outcome, self._expected)
        except AssertionError as failure:
            return str(failure).strip() or "the check failed"
        # A function such as torch.testing.assert_close raises, or returns None.
        return None if passed is None or passed else "the check failed"

    def _outcome(self, fn: Callable[..., Any], *, first: bool = False) -> Any:
        call = bind(fn, self._args, self._kwargs)
        try:
            if self._setup:  # it may reset state outside args, or draw other inputs, which are then undone
                self._setup()
                self._restore()
            result = call()
            settle(result)
            self._platform.synchronize()
            if not (isinstance(result, _VALUES) or library_of(result)):  # a Triton launch returns its kernel
                written = self._outputs or self._inputs.changed()
                if first:
                    self._outputs = written
                result = written[0] if len(written) == 1 else tuple(written) or result
            return _copied(result)
        finally:
            self._restore()

    def _restore(self) -> None:
        self._platform.synchronize()
        self._inputs.restore()
        self._platform.synchronize()


def _copied(value: Any) -> Any:
    """A result may be an argument, or a buffer that the next call overwrites."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", tuple if isinstance(value, tuple) else list)(map(_copied, value))
    return clone(value) if visible_arrays(value) and not is_jax(value) else value
