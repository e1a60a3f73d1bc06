"""`kgauge tune`."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import track

from kgauge.cli import CHECK_FAILED
from kgauge.cli.options import BenchmarkFile, Keyword, PlatformName, open_platform
from kgauge.display import text
from kgauge.errors import InputError, SetupError, StoredDataError, describe_error
from kgauge.storage.atomic import check_writable, write_output
from kgauge.suite.benchmark_file import load_points
from kgauge.suite.case import Case
from kgauge.suite.rows import each_entry
from kgauge.tuner.session import Lookup, Session, entered
from kgauge.tuner.store.directory import Store
from kgauge.tuner.store.entries import Entry, dump_entries, read_entries
from kgauge.tuner.tables import entries_table, lookups_table

command = typer.Typer(no_args_is_help=True, help="Tune ahead of time, and manage the stored results.")

Name = Annotated[str | None, typer.Option("--name", help="Only the entries of this name.")]
Directory = Annotated[Path | None, typer.Option("--store", help="A store's directory, in place of the cache's.")]
AllBuckets = Annotated[bool, typer.Option("--all-buckets", help="Take each call to stand for all of its buckets.")]


@command.command()
def run(
    file: BenchmarkFile,
    keyword: Keyword = None,
    platform: PlatformName = None,
    all_buckets: AllBuckets = False,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Use the running Ray cluster at HOST:PORT.")
    ] = None,
) -> None:
    """Tune all that the benchmarks in FILE call."""
    with contextlib.ExitStack() as stack:
        if ray is not None:
            from kgauge.tuner.executors.ray import connection_to

            stack.enter_context(connection_to(ray))
        _call_all(file, keyword, platform, Session(all_buckets, None if ray is None else "ray"))


@command.command()
def check(
    file: BenchmarkFile, keyword: Keyword = None, platform: PlatformName = None, all_buckets: AllBuckets = False
) -> None:
    """Exit 1 if anything that the benchmarks in FILE call is not tuned."""
    _call_all(file, keyword, platform, Session(all_buckets, only_looks=True))


@command.command()
def show(
    file: Annotated[Path | None, typer.Argument(help="An exported file, in place of the store.")] = None,
    name: Name = None,
    store: Directory = None,
) -> None:
    """List the stored entries."""
    if entries := _named(_read(file) if file else _store(store).entries(), name):
        text.show([entries_table(entries)])
    else:
        print(f"No entries in {file or _store(store).directory}.")


@command.command()
def export(
    file: Annotated[Path | None, typer.Argument(help="Where to write; standard output if left out.")] = None,
    name: Name = None,
    store: Directory = None,
    replace: Annotated[bool, typer.Option("--replace", help="Drop the file's other entries.")] = False,
) -> None:
    """Write the stored entries as one JSON file, which autotune's store= reads."""
    check_writable(file)
    if not (entries := _named(_store(store).entries(), name)):
        raise InputError(f"There is nothing to export in {_store(store).directory}. Run `kgauge tune run FILE` first.")
    if file is None:
        sys.stdout.buffer.write(dump_entries(entries))
        return
    # Reading it first also refuses anything that is not a tuning file of this version.
    before = read_entries(file) if file.is_file() and file.stat().st_size else []
    new = {entry.key.digest for entry in entries}
    kept = [] if replace else [entry for entry in before if entry.key.digest not in new]
    write_output(file, dump_entries(entries + kept))
    print(f"Exported {_count(len(entries))} to {file}" + (f", beside the {len(kept)} that it had." if kept else "."))


@command.command("import")
def import_(
    file: Annotated[Path, typer.Argument(help="An exported file.")], name: Name = None, store: Directory = None
) -> None:
    """Add the entries of an exported file to the store. They replace those with the same key."""
    entries, target = _named(_read(file), name), _store(store)
    for entry in entries:
        target.put(entry)
    print(f"Imported {_count(len(entries))} into {target.directory}.")


@command.command()
def clear(name: Name = None, store: Directory = None) -> None:
    """Delete stored entries."""
    print(f"Deleted {_count(_store(store).clear(name))}.")


def _count(entries: int) -> str:
    return f"{entries} {'entry' if entries == 1 else 'entries'}"


def _store(directory: Path | None) -> Store:
    if directory is not None and (directory.is_file() or (directory.suffix == ".json" and not directory.is_dir())):
        raise InputError(f"--store takes a directory, which {directory} is not.")
    return Store(directory)


def _read(file: Path) -> list[Entry]:
    try:
        return read_entries(file)
    except FileNotFoundError:
        raise InputError(f"{file} does not exist.") from None


def _named(entries: list[Entry], name: str | None) -> list[Entry]:
    chosen = [entry for entry in entries if name in (None, entry.key.name)]
    if entries and not chosen:
        raise InputError(f"No entry is named {name!r}. There are: {', '.join(sorted({e.key.name for e in entries}))}.")
    return chosen


def _call_all(file: Path, keyword: str | None, platform: str | None, session: Session) -> None:
    open_platform(platform)
    lookups: dict[str, Lookup] = {}

    def note(lookup: Lookup) -> None:
        lookups.setdefault(lookup.key.digest, lookup)

    session.report = note
    with entered(session, all_threads=True):
        doing = "Checking" if session.only_looks else "Tuning"
        points = track(load_points(file, keyword), doing, console=Console(stderr=True), transient=True)
        rows = (row for point in points for row, _ in each_entry(point, _call, fatal=(StoredDataError,)))
        failures = [f"{row.label} failed: {row.message}" for row in rows if row.status == "failed"]
        with Console(stderr=True).status("Waiting for the cluster") if session.executor else contextlib.nullcontext():
            failures += map(_describe, session.wait())
    if not lookups and not failures:
        raise InputError(
            f"The benchmarks in {file} are skipped, or call nothing with @kg.autotune or kg.fuse(tune=True)."
        )
    if lookups:
        text.show([lookups_table(list(lookups.values()))])
    misses = sum(lookup.outcome == "miss" for lookup in lookups.values())
    for failure in failures + [f"{misses} of {len(lookups)} would miss."] * bool(misses):
        print(failure, file=sys.stderr)
    if misses or failures:
        raise typer.Exit(CHECK_FAILED)


def _call(entry: Callable[..., Any], case: Case) -> None:
    if case.setup:
        case.setup()
    entry(*case.args, **case.kwargs)


def _describe(error: BaseException) -> str:
    if isinstance(error, SetupError | StoredDataError):
        raise error
    return describe_error(error)
