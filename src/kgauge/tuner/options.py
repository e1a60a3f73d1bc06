"""The options that `tune` and `autotune` share."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from kgauge.errors import InputError, check_choice
from kgauge.measure.options import OPTION_NAMES, Options, check_option_names
from kgauge.tuner.search.search import check_budget

EXECUTORS = ("ray", "distributed")
LAUNCH_OPTIONS = ("grid", "block", "shared_bytes", "cluster", "pdl")
DEFAULT_TIMEOUT_S = 30.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class TuneOptions:
    default: Any = None
    constraint: Callable[..., object] | None = None
    build: Callable[..., object] | None = None
    writes: Any = None
    scratch: Any = ()
    restore_value: Any = ()
    reset_to_zero: Any = ()
    pre_hook: Callable[..., object] | None = None
    prune_configs_by: Mapping[str, Any] | None = None
    reference: Any = None
    check: Any = None  # False: do not check
    max_trials: int | None = None
    max_time_s: float | None = None
    seed: int = 0
    isolate: bool = False
    executor: str | None = None
    timeout_s: float | None = None
    launch: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    sampling: Options = dataclasses.field(default_factory=Options)

    def __post_init__(self) -> None:
        check_budget(self.max_trials, self.max_time_s)
        check_executor(self.executor)
        for name in ("constraint", "build", "pre_hook", "check"):
            value = getattr(self, name)
            if not (value is None or callable(value) or (name == "check" and isinstance(value, bool))):
                raise InputError(f"{name} must be a function, but is {value!r:.80}.")
        if self.timeout_s is not None:
            if not (isinstance(self.timeout_s, numbers.Real) and 0 < self.timeout_s < 1e6):
                raise InputError(f"timeout_s must be a number of seconds from 0 to a million, not {self.timeout_s!r}.")
            if not self.isolate and self.executor != "ray":
                raise InputError(
                    "A candidate can only be stopped in another process. Pass isolate=True with timeout_s."
                )


def check_executor(executor: object) -> None:
    if executor is not None:
        check_choice("executor", executor, EXECUTORS)


def gather_options(given: Mapping[str, Any]) -> TuneOptions:
    """Sort keyword arguments into the tuner's own, a kernel's launch shape and `bench`'s."""
    own = [field.name for field in dataclasses.fields(TuneOptions) if field.name not in ("launch", "sampling")]
    check_option_names(given, [*own, *LAUNCH_OPTIONS, *OPTION_NAMES])
    given = {name: value for name, value in given.items() if value is not None}
    return TuneOptions(
        **{name: given[name] for name in own if name in given},
        launch={name: given[name] for name in LAUNCH_OPTIONS if name in given},
        sampling=Options(**{name: given[name] for name in OPTION_NAMES if name in given and name not in own}),
    )
