"""`kgauge compare`."""

from pathlib import Path
from typing import Annotated

import typer

from kgauge.cli import CHECK_FAILED
from kgauge.display.markup import as_markdown
from kgauge.display.table import Parts, one_line
from kgauge.display.text import show
from kgauge.errors import InputError
from kgauge.stats.runs import MIN_REPEATS
from kgauge.suite import regression
from kgauge.suite.regression import change_table, tally
from kgauge.suite.result_files import read_results


def command(
    old: Annotated[Path, typer.Argument(metavar="OLD.json", help="The baseline, from kgauge bench --json.")],
    new: Annotated[Path, typer.Argument(metavar="NEW.json", help="The results to judge.")],
    fail_above: Annotated[str, typer.Option(help="Exit 1 if a row is surely slower by more than this.")] = "5%",
    noise: Annotated[str | None, typer.Option(help="How much two runs of the same code differ, such as 2%.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on unclear and unmatched rows too.")] = False,
    any_device: Annotated[bool, typer.Option("--any-device", help="Go on if the card or platform differs.")] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")] = False,
) -> None:
    """Compare two results files. Exits 1 on a regression that the samples support."""
    threshold = regression.parse_percent(fail_above, "--fail-above")
    floor = None if noise is None else regression.parse_percent(noise, "--noise")
    before, after = read_results(old), read_results(new)
    warnings = list(regression.caveats(before, after))
    if difference := regression.machine_difference(before.environment, after.environment):
        if not any_device:
            raise InputError(f"{one_line(difference)} To compare them all the same, pass --any-device.")
        warnings.insert(0, difference)
    changes = regression.changes_between(before, after, threshold, floor)
    if all(change.verdict in ("only old", "only new") for change in changes):
        raise InputError(f"{old} and {new} have no row in common. Compare results of the same benchmark file.")
    failing = regression.FAILING + regression.DOUBTFUL * strict
    failed = any(change.verdict in failing for change in changes) or (strict and not after.complete)
    lines = [f"Warning: {warning}" for warning in warnings]
    if floor is not None:
        lines.append(f"The intervals allow for the stated noise of {100 * floor:g}% between runs.")
    elif any(0 < len(row.runs) < MIN_REPEATS for side in (before, after) for row in side.rows):
        lines.append(
            f"The intervals assume noise of {regression.DEFAULT_NOISE:.0%} between runs. "
            f"Measure it with kgauge bench --repeat {MIN_REPEATS} or more, or state it with --noise."
        )
    lines.append(f"{'FAIL' if failed else 'PASS'} at {100 * threshold:g}%: {tally(changes)}.")
    title = f"{new} against {old}, on {after.environment['device']}"
    parts: Parts = [title, change_table(changes), *lines]
    if markdown:
        typer.echo(as_markdown(parts))
    else:
        show(parts)
    if failed:
        raise typer.Exit(CHECK_FAILED)
