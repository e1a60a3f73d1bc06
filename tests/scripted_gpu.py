"""A model of one GPU's queue, so that gates, brackets and calibration are tested without a card.

Launches wait in a queue, a gate holds those behind it, and a host that is late leaves a gap. The costs are known, so
a test knows the right answer: a kernel that `run`s for t µs has a true time of t + FLOOR_US. The host is on the
virtual clock, so it is late only where a test makes it so.
"""

import collections
import contextlib
import ctypes
from types import SimpleNamespace

import numpy as np

from kgauge.cupti.activity_rows import ROW, Activity
from kgauge.errors import DeviceError
from kgauge.runtime.sim.platform import SimPlatform

from virtual_clock import CLOCK

FLOOR_US, EVENT_US, GRAPH_US, COLD_US = 0.9, 1.2, 3.0, 4.0
CHAIN_US = 0.6  # what a graph of several kernels costs more than a graph of one
OVERLAP_US = 0.8
SIDE = 7


def word(address):
    return ctypes.c_uint64.from_address(address)


class ScriptedGpu(SimPlatform):
    name, simulated = "cuda", False
    description = "Scripted GPU"
    info = SimPlatform.info._replace(l2_bytes=4096)

    def __init__(self):
        CLOCK.install()
        self.mappable, self.events_run_backwards = True, False
        self.step_ns = self.event_step_ns = 1  # of %globaltimer, and of events
        self.drain_us = 0  # how long the queue waits for the stores of a stamp, or of "work"
        self.graph_luck_us = lambda: 0  # what an executable graph adds to each of its launches
        self.write_back_us, self._dirty = 0, False  # what work adds to the next pass that evicts L2
        self.log, self.timeouts = [], 0
        self._queue, self._captured, self._events = collections.deque(), None, []
        self._free_ns, self._cold = 0, False
        self._previous, self._all = None, [self]
        self.context = SimpleNamespace(call=lambda doing, function, *args: function(*args)[1])
        self.api = SimpleNamespace(
            cuEventCreate=lambda flags: (0, SimpleNamespace()),
            cuEventRecord=lambda event, stream: (self._submit("event", event) or 0, None),
            cuEventElapsedTime=lambda a, b: (0, (b.ns - a.ns) / 1e6 * (-1 if self.events_run_backwards else 1)),
        )

    def add_second(self):
        """Another GPU of the same process. This one's `record` sees the work of both."""
        second = ScriptedGpu()
        self.device, second.device, second.description = 0, 1, "Second GPU"
        self._all = second._all = [self, second]
        return second

    def other_devices(self):
        return [gpu.device for gpu in self._all if gpu is not self]

    def run(self, us, stream=0, name="work"):
        """Queue a kernel. It takes COLD_US longer after a flush. One named "dependent" starts early."""
        if stream == SIDE:
            start = self._now()
            self.log.append((name, start, start + round(1e3 * (us + FLOOR_US)), SIDE))
        else:
            self._submit(name, 1e3 * us)

    def load(self, program):
        return SimpleNamespace(bind=lambda *_: lambda stream, *words: self._submit(program.name, *words))

    def allocate_mapped(self, nbytes):
        if not self.mappable:
            raise DeviceError("Cannot map host memory.")
        return self.allocate(nbytes)

    def copy(self, target, source, nbytes, stream):
        self.synchronize()
        super().copy(target, source, nbytes, stream)

    def synchronize(self, stream=None):
        self._advance(waiting=True)
        busy_until = max([self._free_ns, *(end for _, _, end, _ in self.log[-4:])])
        CLOCK.advance_to(busy_until)

    def capture(self, work):
        self._captured = nodes = []
        try:
            work(1)
        finally:
            self._captured = None

        def instantiate(stream):
            first = "graph", (GRAPH_US + CHAIN_US * (len(nodes) > 1) + self.graph_luck_us(),)

            def launch(stream):
                now = self._now()
                self._queue.extend((name, words, now) for name, words in [first, *nodes])

            return SimpleNamespace(launch=launch, instantiate=instantiate)

        return instantiate(0)

    @contextlib.contextmanager
    def record(self, who, **kinds):
        """Stands in for `kgauge.cupti.activity.record`."""

        def forget():
            for gpu in self._all:
                gpu.log = []

        def take():
            found = [(*record, device) for device, gpu in enumerate(self._all) for record in gpu.log]
            found.sort(key=lambda record: record[1])
            forget()
            rows = np.zeros(len(found), ROW)
            rows["label"] = range(len(found))
            for column, index in (("start_ns", 1), ("end_ns", 2), ("stream", 3), ("device", 4)):
                rows[column] = [record[index] for record in found]
            return Activity(rows, tuple(record[0] for record in found))

        forget()
        recording = SimpleNamespace(take=take)
        yield recording
        recording.activity = take()

    def _now(self):
        return CLOCK.now_ns

    def _submit(self, name, *words):
        if self._captured is not None:
            self._captured.append((name, words))
        else:
            self._queue.append((name, words, self._now()))
            self._advance(waiting=False)

    def _advance(self, waiting):
        step = max(self.step_ns, 32)
        while self._queue:
            name, words, submitted_ns = self._queue[0]
            start, length = max(self._free_ns, submitted_ns), 1e3 * FLOOR_US
            if name == "dependent" and self._previous not in ("event", "graph"):
                start -= round(1e3 * OVERLAP_US)
            if name == "kg_timer_gate":
                opened, timed_out, ticket, timeout_ns = words
                if word(opened).value >= ticket:
                    length += max(0, self._now() - start)
                elif waiting:
                    word(timed_out).value, self.timeouts, length = ticket, self.timeouts + 1, timeout_ns
                else:
                    return
            elif name == "event":
                words[0].ns, length = start - start % self.event_step_ns, 1e3 * EVENT_US
            elif name == "graph":
                length = 1e3 * words[0]
            elif name in ("kg_timer_stamp", "kg_timer_step"):
                word(words[0]).value = start - start % self.step_ns if name == "kg_timer_stamp" else step
            elif name == "kg_timer_flush_read":
                length, self._cold, self._dirty = length + 1e3 * self.write_back_us * self._dirty, True, False
            elif name in ("kg_timer_delay", "kg_spin"):
                length += words[0] + -(start + words[0]) % self.step_ns
            elif name in ("kg_timer_phase", "kg_phase"):
                length += -start % step + step + step * words[0] / words[1]
            elif not name.startswith("kg_timer_"):
                length, self._cold = length + words[0] + 1e3 * COLD_US * self._cold, False
                self._dirty = True
            self._queue.popleft()
            self._free_ns, self._previous = start + round(length), name
            if name not in ("event", "graph"):
                self.log.append((name, start, self._free_ns, 0))
            if name in ("work", "kg_timer_stamp"):
                self._free_ns += round(1e3 * self.drain_us)
