"""The options that `bench`, `compare` and the tuner share."""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from kgauge.errors import InputError, check_choice

TIMERS = ("auto", "cuda_event", "globaltimer", "cupti", "host")
CACHES = ("cold", "warm", "rotate")
MODES = ("auto", "loop", "graph")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    timer: str = "auto"
    cache: str = "cold"
    mode: str = "auto"
    setup: Callable[[], Any] | None = None
    max_time_s: float | None = None
    sustain_s: float = 0.0
    nbytes: float | None = None
    flops: float | None = None

    def __post_init__(self) -> None:
        for name, valid in (("timer", TIMERS), ("cache", CACHES), ("mode", MODES)):
            check_choice(name, getattr(self, name), valid)
        if self.setup is not None and not callable(self.setup):
            raise InputError(f"setup must be a function without arguments, but is {self.setup!r:.80}.")
        for name in ("max_time_s", "sustain_s", "nbytes", "flops"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
                raise InputError(f"{name} must be a finite number that is not negative, but is {value!r:.80}.")


OPTION_NAMES = tuple(field.name for field in dataclasses.fields(Options))


def check_option_names(given: Iterable[str], valid: Sequence[str] = OPTION_NAMES) -> None:
    for name in (name for name in given if name not in valid):
        hint = "".join(f"Did you mean {near}? " for near in difflib.get_close_matches(name, valid, 1))
        raise InputError(f"Unknown option {name!r}. {hint}The options are: {', '.join(dict.fromkeys(valid))}.")
