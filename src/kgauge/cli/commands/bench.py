"""`kgauge bench`."""

import contextlib
import dataclasses
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from kgauge.cli import BAD_INPUT, CHECK_FAILED, INTERRUPTED
from kgauge.cli.options import BenchmarkFile, Keyword, PlatformName, open_platform
from kgauge.cli.outputs import STDOUT, Outputs, termination_as_interrupt
from kgauge.display.table import one_line
from kgauge.display.text import show
from kgauge.measure.options import CACHES, MODES, TIMERS, Options
from kgauge.measure.side_by_side import DOUBTS
from kgauge.measure.timers.choice import choose_timer
from kgauge.suite.bench_table import bench_report
from kgauge.suite.benchmark_file import BenchmarkPoint, load_points
from kgauge.suite.result_files import read_results, to_csv, to_json
from kgauge.suite.results import Results, Row, environment_of, merged
from kgauge.suite.rows import time_point

_CHECKPOINT_S = 5.0


def command(
    file: BenchmarkFile,
    keyword: Keyword = None,
    platform: PlatformName = None,
    timer: Annotated[str, typer.Option(help=f"One of: {', '.join(TIMERS)}.")] = "auto",
    cache: Annotated[str, typer.Option(help=f"One of: {', '.join(CACHES)}.")] = "cold",
    mode: Annotated[str, typer.Option(help=f"One of: {', '.join(MODES)}.")] = "auto",
    max_time: Annotated[float | None, typer.Option(help="Seconds of sampling for each case, at most.")] = None,
    sustain: Annotated[float, typer.Option(help="Seconds to load the card before each case.")] = 0.0,
    repeat: Annotated[int, typer.Option(min=1, max=100, help="Run in this many processes, for kgauge compare.")] = 1,
    json: Annotated[Path | None, typer.Option(help="Write the results here as JSON; - is standard output.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Write the results here as CSV; - is standard output.")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print no tables.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help=f"Exit 1 on {' and '.join(DOUBTS)} too.")] = False,
) -> None:
    """Time every benchmark in FILE. Exits 1 if a row fails or is wrong."""
    outputs = Outputs(file, json, csv)
    options = Options(timer=timer, cache=cache, mode=mode, max_time_s=max_time, sustain_s=sustain)
    latest: list[Results] = []
    saved_at = time.monotonic()

    def keep(results: Results) -> None:
        """A crash or kill -9 loses the last few seconds at most."""
        nonlocal saved_at
        latest[:] = [results]
        regular = json is not None and json != STDOUT and (json.is_file() or not json.exists())
        if json and regular and time.monotonic() - saved_at > _CHECKPOINT_S:
            outputs.write(json, to_json(results))
            saved_at = time.monotonic()

    with outputs.keeping_stdout_clean():
        try:
            with termination_as_interrupt():
                if repeat == 1:
                    _run_here(file, keyword, platform, options, keep)
                else:
                    flags = {"-k": keyword, "--platform": platform, "--timer": timer, "--cache": cache, "--mode": mode}
                    flags |= {"--max-time": None if max_time is None else str(max_time), "--sustain": str(sustain)}
                    given = [part for flag, value in flags.items() if value is not None for part in (flag, value)]
                    _run_in_processes([str(file.absolute()), *given], repeat, keep)
        except KeyboardInterrupt:
            print(f"kgauge: interrupted after {len(latest[0].rows) if latest else 0} rows.", file=sys.stderr)
            raise typer.Exit(INTERRUPTED) from None
        finally:
            for results in latest:
                try:
                    for path, render in ((json, to_json), (csv, to_csv)):
                        if path:
                            outputs.write(path, render(results))
                finally:
                    show(() if quiet else bench_report(results))
    doubtful = [row.label for row in latest[0].rows if strict and row.warnings.keys() & DOUBTS]
    if doubtful:
        print(one_line(f"kgauge: --strict fails on {', '.join(doubtful)}."), file=sys.stderr)
    if doubtful or any(row.status in ("failed", "wrong") for row in latest[0].rows):
        raise typer.Exit(CHECK_FAILED)


def _run_here(
    file: Path, keyword: str | None, platform_name: str | None, options: Options, keep: Callable[[Results], None]
) -> None:
    platform = open_platform(platform_name)
    choose_timer(options.timer, platform)  # a bad choice is bad input, not a failure of every row
    points = load_points(file, keyword)
    rows: list[Row] = []
    environment: dict[str, object] = {}
    with contextlib.closing(_with_progress(points)) as shown:
        for done, point in enumerate(shown, 1):
            rows += time_point(point, options)
            if done in (1, len(points)):  # by now the frameworks are imported, and the clocks are up
                environment = environment_of(platform)
            keep(Results(environment, rows, complete=done == len(points)))


def _run_in_processes(arguments: list[str], count: int, keep: Callable[[Results], None]) -> None:
    """This process opens no GPU context, which its children would report as another user of the card."""
    repeats: list[Results] = []
    with tempfile.TemporaryDirectory(prefix="kgauge-") as folder:
        for index in range(count):
            print(f"Process {index + 1} of {count}", file=sys.stderr)
            path = Path(folder, f"{index}.json")
            line = [sys.executable, "-P", "-m", "kgauge", "bench", *arguments, "--quiet", "--json", str(path)]
            # In a session of its own, so that Ctrl-C reaches it once, from here, and not again while it saves.
            with subprocess.Popen(line, stdout=sys.stdout, start_new_session=True) as child:
                try:
                    status = child.wait()
                except KeyboardInterrupt:
                    child.send_signal(signal.SIGTERM)
                    child.wait()
                    raise
                finally:
                    if path.exists():
                        repeats.append(read_results(path))
                        so_far = merged(repeats)
                        keep(dataclasses.replace(so_far, complete=so_far.complete and index + 1 == count))
            if status == BAD_INPUT:
                raise typer.Exit(BAD_INPUT)
            if len(repeats) <= index or not repeats[-1].complete:
                print(f"kgauge: process {index + 1} ended early, with status {status}.", file=sys.stderr)
                raise typer.Exit(CHECK_FAILED)


def _with_progress(points: Sequence[BenchmarkPoint]) -> Generator[BenchmarkPoint, None, None]:
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    # No thread redraws it, since one would take the interpreter away from the work that is being timed.
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=len(points))
        for done, point in enumerate(points):
            bar.update(task, completed=done, description=one_line(point.label), refresh=True)
            if not console.is_terminal:
                print(f"[{done + 1}/{len(points)}] {one_line(point.label)}", file=sys.stderr)
            yield point
