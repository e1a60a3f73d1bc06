"""Which timer to use, and why."""

import functools
import logging
from typing import NamedTuple

from kgauge import settings
from kgauge.errors import InputError
from kgauge.runtime import nvml
from kgauge.runtime.platform import Platform

_log = logging.getLogger("kgauge")
_NOT_ON_SIM = ("cuda_event", "cupti")


class TimerChoice(NamedTuple):
    name: str
    reason: str
    detected: bool = False  # nobody asked for it, so it may give way to one that suits the work better


def choose_timer(asked: str, platform: Platform) -> TimerChoice:
    """The argument decides, else KGAUGE_TIMER, else TLLM_PROFILING_TIMER, else the machine."""
    if asked != "auto":
        if platform.simulated and asked in _NOT_ON_SIM:
            raise InputError(f'The sim platform has no {asked} timer. Use timer="auto", "host" or "globaltimer".')
        return announced(TimerChoice(asked, "the timer argument asks for it"))
    from_environment = settings.timer()
    if from_environment and not (platform.simulated and from_environment[0] in _NOT_ON_SIM):
        return announced(TimerChoice(from_environment[0], f"{from_environment[1]} asks for it"))
    if platform.simulated:
        return announced(TimerChoice("host", "sim runs on the host", True))
    if nvml.confidential_compute():
        return announced(TimerChoice("globaltimer", "events are unreliable under confidential compute", True))
    return announced(TimerChoice("cuda_event", "confidential compute is off", True))


@functools.cache
def announced(choice: TimerChoice) -> TimerChoice:
    """Logs each distinct choice once."""
    _log.info("Timing with %s: %s.", choice.name, choice.reason)
    return choice
