"""`kgauge rounds`."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from kgauge.cli import CHECK_FAILED, INTERRUPTED
from kgauge.cli.options import BenchmarkFile, Keyword, PlatformName, open_platform
from kgauge.cli.outputs import Outputs, termination_as_interrupt
from kgauge.suite.benchmark_file import load_points
from kgauge.suite.results import Row, environment_of
from kgauge.suite.rounds import Rounds, rounds_json, rounds_lines, run_rounds
from kgauge.suite.rows import each_entry


def command(
    file: BenchmarkFile,
    rounds: Annotated[int, typer.Option(min=1, max=1_000_000, help="How often to run each entry.")] = 1,
    keyword: Keyword = None,
    platform: PlatformName = None,
    prepared: Annotated[bool, typer.Option("--prepared", help="Capture once, and replay a graph.")] = False,
    trace: Annotated[Path | None, typer.Option(help="Save a trace here. It needs --rounds 1.")] = None,
    json: Annotated[Path | None, typer.Option(help="Write the rounds here as JSON; - is standard output.")] = None,
) -> None:
    """Run every entry in FILE round by round, with its host and device time."""
    outputs = Outputs(file, json, trace)
    if trace and rounds > 1:
        print("Notice: tracing is off for more than one round, since it would change the times.", file=sys.stderr)
        trace = None
    found: list[tuple[Row, Rounds | None]] = []
    with outputs.keeping_stdout_clean():
        where, points = open_platform(platform), load_points(file, keyword)
        run = functools.partial(run_rounds, count=rounds, platform=where, prepared=prepared)
        try:
            with termination_as_interrupt(), _tracing(trace):
                for point in points:
                    for row, result in each_entry(point, run):
                        found.append((row, result))
                        typer.echo("\n".join(rounds_lines(row, result, where.description)) + "\n")
        except KeyboardInterrupt:
            raise typer.Exit(INTERRUPTED) from None
        finally:
            if json and found:
                outputs.write(json, rounds_json(environment_of(where), found))
    if any(row.status == "failed" for row, _ in found):
        raise typer.Exit(CHECK_FAILED)


@contextlib.contextmanager
def _tracing(path: Path | None) -> Iterator[None]:
    if path is None:
        yield
        return
    from kgauge.timeline.trace import trace

    with trace() as recorded:
        yield
    recorded.save(path)
