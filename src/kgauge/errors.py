"""Every error that kgauge raises on purpose. A message names the cause and says what to do."""

from collections.abc import Iterable


class KgaugeError(Exception):
    """The base of all of kgauge's errors."""


class InputError(KgaugeError, ValueError):
    """An argument, an option or a file that the caller gave is not valid."""


class SetupError(KgaugeError, RuntimeError):
    """The machine lacks something: a driver, a compiler, a library or a permission."""


class CompileError(KgaugeError):
    """A kernel did not compile. `log` is the compiler's whole output, and `line` that of the first error."""

    def __init__(self, message: str, log: str = "", line: int | None = None) -> None:
        super().__init__(message)
        self.log = log
        self.line = line


class UnsupportedError(KgaugeError, NotImplementedError):
    """The request is valid, but kgauge, this platform or this card cannot do it."""


class DeviceError(KgaugeError, RuntimeError):
    """The GPU's driver, or the simulator, reported a failure."""


class OutOfMemoryError(DeviceError, MemoryError):
    """An allocation of kgauge's own did not fit."""


class StoredDataError(KgaugeError):
    """A stored file is damaged or comes from a newer release. It is left as it is."""


class FuseError(UnsupportedError):
    """`fuse` refuses a function or its arguments."""


class ScheduleError(FuseError):
    """A forced schedule cannot apply to these arrays."""


class MeasureError(KgaugeError, RuntimeError):
    """No trustworthy time can be given."""


class CuptiError(KgaugeError, RuntimeError):
    """CUPTI failed, or something else holds it."""


class CountersError(CuptiError):
    """Hardware counters cannot be collected as asked."""


class TraceError(KgaugeError, RuntimeError):
    """A trace cannot be recorded or read as asked."""


class TuneError(KgaugeError, RuntimeError):
    """Tuning gave no usable config."""


class TuningMissError(TuneError):
    """A call with `on_miss="error"` has no tuned entry."""


def check_choice(what: str, value: object, valid: Iterable[str]) -> None:
    if value not in (choices := list(valid)):
        raise InputError(f"Unknown {what} {value!r}. Use one of: {', '.join(choices)}.")


def describe_error(error: BaseException) -> str:
    """Someone else's error as one line of limited length."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = " ".join(lines if len(lines) <= 3 else [lines[0], "…", lines[-1]])
    return f"{type(error).__name__}: {text[:400]}".removesuffix(": ")
