"""The `kgauge_bench` fixture. pytest loads this module in every project that has kgauge, so it imports little."""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from kgauge.errors import KgaugeError

if TYPE_CHECKING:
    from kgauge.integrations.pytest_baseline import Ledger
    from kgauge.measure.measurement import Measurement

_LEDGER = pytest.StashKey["Ledger"]()
_FROM_WORKER = "kgauge_results"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("kgauge").addoption
    add("--kgauge-save", metavar="PATH", help="Save the times of kgauge_bench here. Other tests' rows are kept.")
    add("--kgauge-compare", metavar="PATH", help="Fail a test that is slower than in this file.")
    add("--kgauge-fail-above", metavar="PERCENT", default="5%", help="How much slower a test may be. Default: 5%%.")
    add("--kgauge-noise", metavar="PERCENT", help="How much two runs of the same code differ. Default: 2%%.")


def _ledger(config: pytest.Config) -> "Ledger":
    if _LEDGER not in config.stash:
        from kgauge.integrations.pytest_baseline import Ledger

        save, baseline = (config.getoption(name) for name in ("kgauge_save", "kgauge_compare"))
        folder = config.invocation_params.dir
        limits = config.getoption("kgauge_fail_above"), config.getoption("kgauge_noise")
        config.stash[_LEDGER] = Ledger(
            folder / save if save else None, folder / baseline if baseline else None, *limits
        )
    return config.stash[_LEDGER]


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("kgauge_save") or config.getoption("kgauge_compare"):
        try:
            _ledger(config)
        except KgaugeError as error:
            raise pytest.UsageError(str(error)) from error


@pytest.fixture
def kgauge_bench(request: pytest.FixtureRequest) -> Callable[..., "Measurement"]:
    """`kg.bench`, whose result is also saved and compared. `name=` tells several calls in one test apart."""
    from kgauge.measure.bench import bench

    calls = itertools.count(1)

    def run(fn: Callable[..., Any], args: Sequence[Any] = (), *, name: str = "", **options: Any) -> "Measurement":
        __tracebackhide__ = True
        measurement, call = bench(fn, args, **options), next(calls)
        entry = str(name) or (f"call {call}" if call > 1 else "")
        if failure := _ledger(request.config).record(request.node.nodeid, entry, measurement):
            pytest.fail(failure, pytrace=False)
        return measurement

    return run


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Under pytest-xdist, workers hand their rows to the process that saves them."""
    if text := getattr(node, "workeroutput", {}).get(_FROM_WORKER):
        _ledger(node.config).take_over(text)


def pytest_sessionfinish(session: pytest.Session) -> None:
    if ledger := session.config.stash.get(_LEDGER, None):
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput[_FROM_WORKER] = ledger.hand_over()
        else:
            ledger.save()


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if (ledger := config.stash.get(_LEDGER, None)) and (lines := list(ledger.summary())):
        terminalreporter.section("kgauge")
        for line in lines:
            terminalreporter.write_line(line)
