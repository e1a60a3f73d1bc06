"""`kgauge trace`."""

import os
import runpy
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Annotated

import typer

from kgauge.cli import CHECK_FAILED
from kgauge.cli.options import PlatformName, open_platform
from kgauge.display.text import show
from kgauge.errors import InputError, KgaugeError
from kgauge.timeline.trace import INTERVAL_US, MAX_SCOPES, check_output, own_rank, trace

_BY_SIGNAL = 128


def command(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Python script, unchanged.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own. Put -- before them.")] = None,
    output: Annotated[
        list[Path] | None,
        typer.Option(
            "-o", "--output", help="A .pftrace for Perfetto, or a .json for Tracy. It may hold {rank}. Repeatable."
        ),
    ] = None,
    ops: Annotated[bool, typer.Option("--ops", help="Give each kernel its operator, module and line.")] = False,
    clock: Annotated[str, typer.Option(help="The clock of scopes: cycle or realtime.")] = "cycle",
    metrics: Annotated[str | None, typer.Option(help="Hardware counters: sampled, live, or names with commas.")] = None,
    interval_us: Annotated[float, typer.Option(help="The time from one sample to the next.")] = INTERVAL_US,
    ranges: Annotated[str, typer.Option(help="Counters for each kernel, or each zone.")] = "kernel",
    records_per_warp: Annotated[int | None, typer.Option(help="Room for scope records; a scope takes two.")] = None,
    block_stride: Annotated[int, typer.Option(help="Record scopes in one block of this many.")] = 1,
    warp: Annotated[list[int] | None, typer.Option(help="Record scopes in this warp only. Repeatable.")] = None,
    max_mib: Annotated[int, typer.Option(min=1, help="GPU memory for scope buffers.")] = 2048,
    max_scopes: Annotated[int, typer.Option(min=0, help="Export a sample past this many scopes; 0: all.")] = MAX_SCOPES,
    platform: PlatformName = None,
) -> None:
    """Run SCRIPT, and save one timeline of its zones, GPU activity and in-kernel scopes."""
    if not script.is_file():
        raise InputError(f"Cannot run {script}: no such file.")
    rank = own_rank()
    paths = output or [Path(f"{script.stem}{'' if rank is None else '.{rank}'}.pftrace")]
    targets = [check_output(path, rank) for path in paths]
    if rank and not all("{rank}" in str(path) for path in paths):
        print(f"kgauge: warning: rank {rank} writes the same file as the others. Put {{rank}} in -o.", file=sys.stderr)
    recording = trace(
        ops=ops,
        interval_us=interval_us,
        clock=clock,
        metrics=metrics,
        ranges=ranges,
        records_per_warp=records_per_warp,
        block_stride=block_stride,
        warps=warp or None,
        max_bytes=max_mib << 20,
    )
    open_platform(platform)
    parent, status, failure = os.getpid(), None, None
    try:
        with recording:
            status = _run(script, arguments or [])
    except KgaugeError as error:
        if status is None:
            raise
        failure = error
    if os.getpid() == parent:
        for target in targets:
            recording.save(target, max_scopes=max_scopes or None)
        if not rank:
            show(recording.summary()._parts())
        print(f"Saved {', '.join(map(str, targets))}")
    if failure is not None and not status:
        raise failure
    raise typer.Exit(status or 0)


command.context_settings = {"ignore_unknown_options": True}  # type: ignore[attr-defined]


def _run(script: Path, arguments: list[str]) -> int:
    """Run it as `python script` would, and give its exit status."""
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(_BY_SIGNAL + number))
    try:
        runpy.run_path(str(script), run_name="__main__")
        _join_threads()
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return CHECK_FAILED
    except BaseException as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return _BY_SIGNAL + signal.SIGINT if isinstance(error, KeyboardInterrupt) else CHECK_FAILED
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0


def _join_threads() -> None:
    """Wait for the script's threads, as Python does. An executor's idle workers never end before the process does."""
    for thread in threading.enumerate():
        origin = getattr(getattr(thread, "_target", None), "__module__", None) or type(thread).__module__
        if thread is not threading.current_thread() and not thread.daemon and not origin.startswith("concurrent."):
            thread.join()
