"""Writes a trace as a stream: what viewers draw, and then the recording itself, for kgauge to read back."""

import contextlib
import dataclasses
import importlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from kgauge.errors import InputError
from kgauge.timeline.analysis.summary import scope_totals
from kgauge.timeline.files import recording
from kgauge.timeline.files.tracks import draw
from kgauge.timeline.recorded import Recorded, ScopedLaunch

WRITERS = {".pftrace": "perfetto", ".perfetto-trace": "perfetto", ".json": "chrome"}


def save(recorded: Recorded, target: Path, max_scopes: int | None) -> list[str]:
    """It gives the notes on what this file leaves out."""
    chosen, notes = sample_warps(recorded.launches, max_scopes)
    if notes:
        launches = [_only(launch, ours) for launch, ours in zip(recorded.launches, chosen, strict=True)]
        totals, everything = scope_totals(recorded), recorded.notes + notes
        recorded = dataclasses.replace(recorded, launches=launches, scope_totals=totals, notes=everything)
    writer = importlib.import_module(f"kgauge.timeline.files.{WRITERS[target.suffix]}")
    try:
        with _replacing(target) as file:
            writer.write(file, draw(recorded), recording.pack(recorded))
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}.") from error
    return notes


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A reader sees the old file or the whole new one. A pipe is written to, and not replaced."""
    target = path.resolve()
    in_place = target.exists() and not target.is_file()
    beside = target if in_place else target.with_name(f".{target.name[:128]}.{os.urandom(8).hex()}.tmp")
    with contextlib.ExitStack() as cleanup, open(beside, "wb") as file:
        if in_place:
            yield file
            return
        cleanup.callback(beside.unlink, missing_ok=True)
        yield file
        file.flush()
        os.fsync(file.fileno())
        os.replace(beside, target)


def _only(launch: ScopedLaunch, warps: NDArray[np.bool_]) -> ScopedLaunch:
    d = launch.decoded
    kept = warps[d.warp]
    scopes = {name: getattr(d, name)[kept] for name in ("scope", "depth", "offset", "ticks")}
    renumbered = (np.cumsum(warps, dtype=np.int32) - 1)[d.warp[kept]]
    decoded = dataclasses.replace(d, warps=d.warps[warps], ns_per_tick=d.ns_per_tick[warps], warp=renumbered, **scopes)
    return dataclasses.replace(launch, decoded=decoded, entry_ns=launch.entry_ns[warps], exit_ns=launch.exit_ns[warps])


def sample_warps(launches: Sequence[ScopedLaunch], max_scopes: int | None) -> tuple[list[NDArray[np.bool_]], list[str]]:
    """Which warps of each launch to draw. Whole SMs come first, since a missing block would look like an idle SM."""
    warps = [launch.decoded.warps for launch in launches]
    scopes = [np.bincount(launch.decoded.warp, minlength=len(launch.decoded.warps)) for launch in launches]
    total = sum(int(counts.sum()) for counts in scopes)
    # Each warp is a slice too.
    if max_scopes is None or max(total, sum(map(len, warps))) <= max_scopes:
        return [np.ones(len(ours), bool) for ours in warps], []
    sm, weight = np.concatenate([ours["sm"] for ours in warps]), np.concatenate(scopes) + 1
    by_sm = np.bincount(sm, weight)
    used = np.flatnonzero(by_sm)
    count = min(max(int(max_scopes // by_sm.max()), 1), len(used))
    chosen = np.isin(sm, used[np.linspace(0, len(used) - 1, count).astype(int)])
    how = f"those of {count} of the {len(used)} SMs"
    if weight[chosen].sum() > max_scopes:
        keys = np.concatenate([ours["block"].astype(np.int64) + (number << 32) for number, ours in enumerate(warps)])
        block = np.unique(keys[chosen], return_inverse=True)[1]
        stride = -(-int(weight[chosen].sum()) // max(max_scopes, 1))
        chosen[chosen] = block % stride == 0
        how = f"those of one block in {stride:,} on one SM"
    shown = int((weight[chosen] - 1).sum())
    note = f"This file shows a sample of {shown:,} of the {total:,} scopes: {how}. Raise max_scopes for more."
    return np.split(chosen, np.cumsum([len(ours) for ours in warps])[:-1]), [note]
