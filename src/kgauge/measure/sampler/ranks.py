"""Keeps the ranks of a process group in step, so that work with collectives can be timed.

Whatever decides how often the work is called goes through `gather`, and so is decided alike everywhere.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from kgauge.errors import InputError, MeasureError, describe_error
from kgauge.measure.sampler.harness import Harness, Job, Sample
from kgauge.runtime.platform import Platform

T = TypeVar("T")


class Ranks:
    """One process on its own, and the base of a group."""

    in_step = False

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the same order everywhere."""
        return [value]

    def agreed(self, value: T) -> T:
        return self.gather(value)[0]

    def first_reason(self, reason: str | None) -> str | None:
        return reason

    def together(self, step: Callable[[], T]) -> T:
        """If `step` raises on one rank, this raises on all."""
        return step()

    def sample(self, harness: Harness, jobs: Sequence[Job], timer: str, stream: int) -> list[Sample | None]:
        return harness.run(jobs, timer, stream)


class _Group(Ranks):
    in_step = True

    def __init__(self, group: Any, platform: Platform) -> None:
        dist = sys.modules.get("torch.distributed")
        if dist is None or not isinstance(group, getattr(dist, "ProcessGroup", ())):
            raise InputError(
                "group must be a torch.distributed process group that this rank is in, such as "
                f"torch.distributed.group.WORLD, but is {group!r:.80}."
            )
        self._dist, self._group, self._line_up = dist, group, None
        if "nccl" in dist.get_backend(group) and not platform.simulated:
            # Hosts leave a barrier tens of microseconds apart, and a collective would count the wait for the last.
            token = sys.modules["torch"].zeros(1, device=f"cuda:{platform.device}")
            self._line_up = lambda: dist.all_reduce(token, group=group)
            self._line_up()

    def gather(self, value: T) -> list[T]:
        values = [value] * self._dist.get_world_size(self._group)
        self._dist.all_gather_object(values, value, group=self._group)
        return values

    def first_reason(self, reason: str | None) -> str | None:
        return next((f"on rank {rank}, {why}" for rank, why in enumerate(self.gather(reason)) if why), None)

    def together(self, step: Callable[[], T]) -> T:
        try:
            result = step()
        except Exception as error:
            self.first_reason(describe_error(error))
            raise
        if failure := self.first_reason(None):
            raise _elsewhere(failure)
        return result

    def sample(self, harness: Harness, jobs: Sequence[Job], timer: str, stream: int) -> list[Sample | None]:
        return [self._slowest(harness, job, timer, stream) for job in jobs]

    def _slowest(self, harness: Harness, job: Job, timer: str, stream: int) -> Sample | None:
        self.gather(None)
        (own,) = harness.run([job], timer, stream, self._line_up)
        reports = self.gather((own, job.gated, job.held, job.leaks, job.error is not None))
        samples, gated, held, leaks, failed = zip(*reports, strict=True)
        job.gated, job.held, job.leaks = all(gated), min(held), max(leaks)
        if any(failed):
            failure = self.first_reason(describe_error(job.error) if job.error else None)
            job.error = job.error or _elsewhere(failure)
        if None in samples:
            return None
        return Sample(max((s.reading for s in samples), key=lambda r: r.raw_us), max(s.host_us for s in samples))


def _elsewhere(failure: str | None) -> MeasureError:
    return MeasureError(f"Another rank has failed: {failure}")


ALONE = Ranks()


def ranks_of(group: Any, platform: Platform) -> Ranks:
    return ALONE if group is None else _Group(group, platform)
