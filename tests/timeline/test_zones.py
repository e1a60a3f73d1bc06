import asyncio
import subprocess
import threading
import time

import pytest

import kgauge as kg
from kgauge.timeline import zones

from cuda_headers import nvtx_flags
from processes import run_python


def test_context_manager_and_decorators_nest_and_time():
    @kg.zone
    def bare(depth):
        return bare(depth - 1) if depth else time.sleep(0.01) or "result"

    with kg.trace() as t, kg.zone("outer"):
        assert kg.zone("named")(bare)(2) == "result"
    summary = t.summary()
    assert {name: entry.count for name, entry in summary.items()} == {"outer": 1, "named": 1, bare.__qualname__: 3}
    assert 10_000 <= summary[bare.__qualname__].min_us <= summary["named"].total_us <= summary["outer"].total_us


def test_threads_coroutines_and_generators_keep_their_own_zones():
    @kg.zone("coroutine")
    async def pause(seconds):
        await asyncio.sleep(seconds)

    async def both():
        await asyncio.gather(pause(0.01), pause(0.03))

    @kg.zone("generator")
    def numbers():
        time.sleep(0.01)
        yield 1

    with kg.trace() as t:
        thread = threading.Thread(target=kg.zone("thread")(lambda: asyncio.run(both())))
        thread.start()
        assert list(numbers()) == [1]
        thread.join()
    summary = t.summary()
    assert summary["coroutine"].count == 2 and summary["coroutine"].max_us >= 29_000
    assert summary["generator"].total_us >= 10_000 and summary["thread"].total_us >= 29_000


def test_zones_neither_break_nor_recompile_a_torch_graph():
    import torch

    graphs, inner = [], kg.zone("inner")(lambda x: x.sin())

    @kg.zone("outer")
    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    def model(x):
        with kg.zone("block"):
            return inner(x) + 1

    model(torch.zeros(3))
    with kg.trace() as t:
        assert model(torch.zeros(3)).tolist() == [1, 1, 1]
    assert (len(graphs), list(t.summary())) == (1, ["outer"])


def test_zones_that_cross_the_traces_edges():
    before, after = kg.zone("before"), kg.zone("after")
    before.__enter__()
    with kg.trace() as t:
        after.__enter__()
        before.__exit__(None, None, None)
    after.__exit__(None, None, None)
    assert list(t.summary()) == ["after"]


def test_zones_past_the_limit_are_counted(monkeypatch):
    monkeypatch.setattr(zones, "MAX_ZONES", 2)
    with kg.trace() as t:
        for _ in range(5):
            kg.zone("z")(int)()
    assert t.summary()["z"].count == 2 and t.notes[0].startswith("3 zones")


def test_what_was_recorded_survives_an_interrupt_and_the_next_trace_works(tmp_path):
    with pytest.raises(KeyboardInterrupt), kg.trace(output=tmp_path / "run.json") as t, kg.zone("cut short"):
        raise KeyboardInterrupt
    assert t.summary()["cut short"].count == 1 and "cut short" in (tmp_path / "run.json").read_text()
    with kg.trace() as t:
        pass
    assert (len(t.summary()), len(t.scopes()["name"]), len(t.activity()["name"])) == (0, 0, 0)


def test_misuse_gets_a_clear_error():
    with kg.trace() as t:
        with pytest.raises(kg.TraceError, match="already running"), kg.trace():
            pass
        with pytest.raises(kg.TraceError, match="not ended"):
            t.summary()
        with pytest.raises(kg.KgaugeError, match="sim"):
            t.enable_metrics()
        t.disable_metrics()
        with pytest.raises(kg.InputError, match="threads"):
            kg.scope_buffer(1, 2048)
    with pytest.raises(kg.TraceError, match="records once"), t:
        pass
    with pytest.raises(kg.KgaugeError, match="sim"), kg.trace(metrics="live"):
        pass
    with pytest.raises(kg.InputError, match="string"):
        kg.zone(3)
    with kg.trace(), kg.zone("still works"):
        pass


@pytest.mark.parametrize(
    "options",
    [
        {"clock": "wall"},
        {"ranges": "all"},
        {"warps": []},
        {"warps": [32]},
        {"warps": 1},
        {"block_stride": 0},
        {"records_per_warp": 1.5},
        {"max_bytes": -1},
        {"metrics": True},
        {"output": "run.txt"},
        {"output": "no/a.json"},
    ],
)
def test_bad_options_are_refused_before_anything_runs(options):
    with pytest.raises(kg.InputError):
        kg.trace(**options)


TOOL = r"""
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
static int push(const char* name) { return printf("push %s\n", name); }
static int pop(void) { return printf("pop\n"); }
int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t tables) {
  NvtxFunctionTable table;
  unsigned size;
  const NvtxExportTableCallbacks* callbacks = tables(NVTX_ETID_CALLBACKS);
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  *table[NVTX_CBID_CORE_RangePushA] = (NvtxFunctionPointer)push;
  *table[NVTX_CBID_CORE_RangePop] = (NvtxFunctionPointer)pop;
  return 1;
}
"""


def test_an_attached_nvtx_tool_sees_zones(tmp_path):
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", *nvtx_flags()]
    subprocess.run([*build, "-o", tmp_path / "tool.so"], input=TOOL, text=True, check=True)
    script = "import kgauge as kg\nwith kg.zone('a'), kg.zone('b'): pass"
    done = run_python("-c", script, env={"NVTX_INJECTION64_PATH": str(tmp_path / "tool.so")})
    assert done.stdout.splitlines() == ["push a", "push b", "pop", "pop"], done.stderr
