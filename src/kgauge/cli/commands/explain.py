"""`kgauge explain`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from kgauge.cli import CHECK_FAILED
from kgauge.cli.options import BenchmarkFile, Keyword, PlatformName, open_platform
from kgauge.errors import InputError
from kgauge.storage.atomic import check_writable, write_output
from kgauge.suite.benchmark_file import load_points

MAX_POINTS = 200


def command(
    file: BenchmarkFile,
    output: Annotated[Path, typer.Option("--output", "-o", help="Where the page goes.")] = Path("report.html"),
    keyword: Keyword = None,
    platform: PlatformName = None,
) -> None:
    """Write one page that times each benchmark in FILE and says what bounds it, and at which line."""
    # Matplotlib is slow to import, and `kgauge --help` imports every command.
    from kgauge.explain.gather import gather
    from kgauge.explain.page import render_page

    check_writable(output)
    if output.exists() and file.exists() and output.samefile(file):
        raise InputError(f"The page would overwrite the benchmark file {file}. Choose another path with -o.")
    where, points = open_platform(platform), load_points(file, keyword)
    if len(points) > MAX_POINTS:
        raise InputError(f"{file} has {len(points):,} points, and a page holds {MAX_POINTS}. Choose some with -k.")
    findings = gather(file.name, track(points, "Explaining", console=Console(stderr=True), transient=True), where)
    write_output(output, render_page(findings).encode(errors="replace"))
    missing = dict(findings.missing)
    for point in findings.points:
        for entry in point.entries:
            missing |= entry.missing
            if entry.status != "ok":
                print(f"{point.label}, {entry.name}: {entry.status}: {entry.message}")
            elif entry.verdict:
                print(f"{point.label}, {entry.name}: {entry.verdict.sentence}")
    for part, reason in missing.items():
        print(f"{part}: not available. {reason}")
    print(f"Wrote {output}")
    if not findings.all_right:
        raise typer.Exit(CHECK_FAILED)
