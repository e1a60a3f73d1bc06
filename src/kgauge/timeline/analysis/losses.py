"""What a trace could not record, in words."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from kgauge.cupti.activity_rows import CALL, Activity
from kgauge.runtime.selection import gpu_names
from kgauge.timeline.recorded import ScopedLaunch


def activity_notes(found: Activity) -> list[str]:
    notes = [f"{found.dropped:,} activity records were dropped, and are not shown."] if found.dropped else []
    if found.untimed:
        notes.append(f"{found.untimed:,} activity records came from CUPTI without a time, and are not shown.")
    return notes


def other_gpu_notes(found: Activity, device: int) -> list[str]:
    others = set(np.unique(found["device"][found["kind"] != CALL]).tolist()) - {device}
    note = (
        f"This trace follows cuda:{device}. The work on {gpu_names(others)} is placed by CUPTI's own clock, which may "
        "be microseconds off, and has no counters. Make a GPU current before the trace starts to follow that one."
    )
    return [note] * bool(others)


def scope_notes(launches: Sequence[ScopedLaunch], asked_stride: int) -> list[str]:
    by_kernel: dict[str, list[ScopedLaunch]] = defaultdict(list)
    for launch in launches:
        by_kernel[launch.kernel].append(launch)
    return [f"{kernel}: {note}" for kernel, ours in by_kernel.items() for note in _kernel_notes(ours, asked_stride)]


def _kernel_notes(launches: Sequence[ScopedLaunch], asked_stride: int) -> list[str]:
    notes, decoded = [], [launch.decoded for launch in launches]
    filled = [d for d in decoded if len(d.warps)]
    if lost := sum(d.lost for d in decoded):
        needed = max(int(d.warps["count"].max()) + int(d.warps["name_words"].max()) for d in filled)
        notes.append(
            f"{lost:,} records were lost to full buffers, so later scopes are missing. "
            f"Pass records_per_warp={needed + needed // 8 + 16}."
        )
    if unpaired := sum(d.unpaired for d in decoded):
        notes.append(f"{unpaired:,} records had no matching begin or end, and are not shown.")
    if unfinished := sum(d.unfinished for d in decoded):
        notes.append(f"{unfinished:,} warps did not finish, and are not shown. A Triton kernel must call finish.")
    if (stride := max(d.layout.block_stride for d in decoded)) > 1:
        cure = "" if stride == asked_stride else " The grid is large: pass records_per_warp to record every block."
        notes.append(f"only one block in {stride} was recorded.{cure}")
    if any(d.layout.block_slots * d.layout.block_stride < d.warps["blocks"][0] for d in filled):
        notes.append("the grid was larger than kg.scope_buffer was told, so its last blocks are missing.")
    if any(d.layout.warp_mask.bit_count() < d.warps["warps"][0] for d in filled):
        notes.append("only some warps of each block were recorded.")
    if overwritten := sum(int(d.warps["launches"].max()) - 1 for d in filled):
        notes.append(
            f"{overwritten:,} launches were overwritten. "
            "A replayed graph, or a buffer that is passed again, keeps only its last launch."
        )
    return notes
