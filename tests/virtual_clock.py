"""A clock for the sampler and the tuner that only a test moves, so that no time depends on the machine's load."""

import importlib
import time

_READERS = """
    measure.bench measure.worker measure.timers.brackets measure.timers.gate measure.sampler.harness
    measure.sampler.inspection measure.sampler.sampler tuner.driver tuner.race.evaluator tuner.race.racing
"""
_READ_NS = 1000  # so that no interval is empty, and every deadline comes


class VirtualClock:
    """Stands in for the `time` module."""

    __slots__ = ("installed", "now_ns")  # values in a __dict__ would count in the digest of a candidate's source

    def __init__(self):
        self.now_ns, self.installed = 0, False

    def install(self):
        if not self.installed:
            self.now_ns, self.installed = time.monotonic_ns(), True  # a deadline may be set already
            _give_readers(self)

    def uninstall(self):
        if self.installed:
            self.installed = False
            _give_readers(time)

    def advance_to(self, ns):
        self.now_ns = max(self.now_ns, ns)

    def monotonic_ns(self):
        self.now_ns += _READ_NS
        return self.now_ns

    def sleep(self, seconds):
        self.now_ns += round(1e9 * seconds)

    def monotonic(self):
        return self.monotonic_ns() / 1e9

    perf_counter_ns, perf_counter = monotonic_ns, monotonic


def _give_readers(source):
    for name in _READERS.split():
        module = importlib.import_module(f"kgauge.{name}")
        assert hasattr(module, "time"), f"{name} reads no clock"
        module.time = source


CLOCK = VirtualClock()


def pause(ms):
    """Take exactly this long. It installs the clock, because a worker process has no fixture to do that."""
    CLOCK.install()
    CLOCK.now_ns += round(ms * 1e6)


def timing_out_only(config):
    """A `_Line.call` that keeps the time limit for this config's trial. A busy machine may delay any other call."""
    from kgauge.tuner.executors.remote import _Line

    def call(line, method, *arguments, timeout_s, real=_Line.call):
        limited = method == "screen" and arguments[0] == config
        return real(line, method, *arguments, timeout_s=timeout_s if limited else 200)

    return call
