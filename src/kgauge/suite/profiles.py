"""The rows of `kgauge profile`, for a terminal and as a JSON file."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kgauge.counters.profile import Profile, profile
from kgauge.display.table import Parts
from kgauge.storage.formats import Format
from kgauge.suite.benchmark_file import BenchmarkPoint
from kgauge.suite.case import Case
from kgauge.suite.results import Row
from kgauge.suite.rows import each_entry

PROFILE = Format("kgauge-profile", 1)
ProfileRow = tuple[Row, Profile | None]


def profile_point(point: BenchmarkPoint, cache: str) -> Iterator[ProfileRow]:
    def run(fn: Callable[..., Any], case: Case) -> Profile:
        return profile(fn, case.args, kwargs=case.kwargs, setup=case.setup, cache=cache)

    return each_entry(point, run)


def profile_parts(row: Row, found: Profile | None) -> Parts:
    return [row.label, *([f"{row.status}: {row.message}"] if found is None else found._parts()), ""]


def profiles_json(rows: Sequence[ProfileRow], device: str, cache: str) -> str:
    return PROFILE.dumps(device=device, cache=cache, rows=[row.head() | _fields(found) for row, found in rows])


def _fields(found: Profile | None) -> dict[str, Any]:
    kernels = [dataclasses.asdict(kernel) for kernel in found or ()]
    for kernel in kernels:
        del kernel["source"]
    return {"notes": found.notes if found is not None else (), "kernels": kernels}
