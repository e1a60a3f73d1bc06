"""`kgauge report`."""

from pathlib import Path
from typing import Annotated

import typer

from kgauge.display.text import show
from kgauge.errors import InputError
from kgauge.storage.atomic import check_writable, write_output


def command(
    files: Annotated[list[Path], typer.Argument(metavar="TRACE...", help="One trace, or one for each rank of a job.")],
    against: Annotated[Path | None, typer.Option(metavar="OLD", help="Show what changed since this trace.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Also write a page with pictures.")] = None,
    fuse: Annotated[bool, typer.Option("--fuse", help="Also build, check and time fusions. It needs the GPU.")] = False,
) -> None:
    """Say what costs most in a trace of kgauge's or torch.profiler's, with the line and the cure."""
    # `kgauge --help` imports every command, and these are slow to import.
    from kgauge.explain.report.report import make_report
    from kgauge.timeline.load import load_trace

    check_writable(output)
    if output is not None and output.resolve() in {path.resolve() for path in (*files, against) if path}:
        raise InputError(f"The page would overwrite the trace {output}. Choose another path with -o.")
    if against is not None and len(files) > 1:
        raise InputError("--against compares one trace with one other. Name a single rank's.")
    traces, titles = {}, dict[int, str]()
    for path in files:
        trace = load_trace(path)
        rank = trace._result().rank
        if len(files) > 1 and (rank is None or rank in traces):
            cause = "is no rank's" if rank is None else f"is rank {rank}, as {titles[rank]} is"
            raise InputError(f"{path} {cause}. Give one trace for each rank, or compare two runs with --against.")
        traces[rank or 0], titles[rank or 0] = trace, path.name
    report = make_report(traces, titles, None if against is None else load_trace(against), fuse=fuse)
    if output is not None:
        from kgauge.explain.report.page import render_report

        write_output(output, render_report(report).encode(errors="replace"))
    show([*report._parts(), *[f"Wrote {output}"] * (output is not None)])
