"""`kgauge bench`."""

import itertools
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from kgauge.cli.options import CHECK_FAILED, BenchmarkFile, Keyword, PlatformName, check_writable, open_platform
from kgauge.measure.benchmark_file import load_points
from kgauge.measure.rows import run_point
from kgauge.report.bench_table import bench_table
from kgauge.report.result_files import write_csv, write_json


def command(
    file: BenchmarkFile,
    keyword: Keyword = None,
    platform: PlatformName = None,
    timer: Annotated[str, typer.Option(help="auto, cuda_event, globaltimer or host.")] = "auto",
    json: Annotated[Path | None, typer.Option(help="Write the results here as JSON.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Write the results here as CSV.")] = None,
) -> None:
    """Time every benchmark in FILE."""
    check_writable(json, csv)
    ran_on = open_platform(platform).description
    progress = track(load_points(file, keyword), "Timing", console=Console(stderr=True), transient=True)
    points = [run_point(point, timer) for point in progress]
    for _, group in itertools.groupby(points, lambda rows: rows[0].benchmark):
        Console().print(bench_table(list(group), ran_on))
    rows = [row for point in points for row in point]
    if json:
        write_json(json, rows, ran_on)
    if csv:
        write_csv(csv, rows)
    if any(row.status in ("failed", "wrong") for row in rows):
        raise typer.Exit(CHECK_FAILED)
