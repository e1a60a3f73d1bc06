"""`kgauge count`."""

from pathlib import Path
from typing import Annotated

import typer

from kgauge.cli import CHECK_FAILED
from kgauge.cli.options import BenchmarkFile, Keyword, PlatformName, open_platform
from kgauge.counters.count import check_cache
from kgauge.counters.metrics.catalog import gpu_with_counters, parse_names
from kgauge.counters.metrics.overview import MEANINGS
from kgauge.display.text import show
from kgauge.storage.atomic import check_writable, write_output
from kgauge.suite.benchmark_file import load_points
from kgauge.suite.counts import count_parts, count_point, counts_json


def command(
    file: BenchmarkFile,
    keyword: Keyword = None,
    platform: PlatformName = None,
    metrics: Annotated[str | None, typer.Option(metavar="M1,M2", help="These, in place of the overview.")] = None,
    cache: Annotated[str, typer.Option(help="cold empties L2 before each pass; warm does not.")] = "cold",
    json: Annotated[Path | None, typer.Option(help="Write the values here as JSON.")] = None,
) -> None:
    """Read hardware counters for each kernel of each benchmark in FILE."""
    check_writable(json)
    check_cache(cache)
    asked = None if metrics is None else parse_names(metrics)
    gpu, catalog = gpu_with_counters(open_platform(platform))
    names = catalog.schedule(asked or catalog.overview).metrics
    rows = []
    for point in load_points(file, keyword):
        for row in count_point(point, asked, cache):
            show(count_parts(*row))
            rows.append(row)
    show(f"{MEANINGS[name].name}: {MEANINGS[name].meaning}" for name in names if name in MEANINGS)
    if json:
        write_output(json, counts_json(rows, gpu.description, catalog.chip).encode())
    if any(row.status == "failed" for row, _ in rows):
        raise typer.Exit(CHECK_FAILED)
