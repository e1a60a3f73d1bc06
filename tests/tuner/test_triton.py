"""Without a GPU, these run in Triton's interpreter."""

import contextlib
import importlib
import threading
from types import SimpleNamespace

import pytest
import torch

import kgauge as kg

triton = pytest.importorskip("triton")
tl = importlib.import_module("triton.language")


@pytest.fixture
def jit(device, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1" if device == "cpu" else "0")
    return triton.jit


def add(x, out, n, BLOCK: tl.constexpr, BUG: tl.constexpr = 0):
    tl.static_assert(BUG != 2)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out + at, tl.load(x + at, at < n) + BUG, at < n)


def grid(meta):
    return (triton.cdiv(100, meta["BLOCK"]),)


def configs(*blocks, **options):
    return [triton.Config({"BLOCK": block}, num_warps=2, **options) for block in blocks]


def arrays(device):
    return torch.arange(100.0, device=device), torch.ones(100, device=device)


@pytest.mark.parametrize("option", [None, "restore_value", "reset_to_zero"])
def test_a_kernel_switches_in_one_line_and_is_applied_once(jit, device, option):
    space = [*configs(64, 128), *(triton.Config({"BLOCK": 128, "BUG": bug}) for bug in (1, 2))]
    kernel = kg.autotune(configs=space, key=["n"], **({option: ["out"]} if option else {}))(jit(add))
    x, out = arrays(device)
    kernel[grid](x, out, 100)
    assert torch.equal(out, x + (option != "reset_to_zero"))
    assert sorted(trial.status for trial in kernel.last_result.trials) == ["failed", "ok", "ok", "wrong"]
    assert kernel.best_config in space[:2]
    again = kg.autotune(space, ["n"], on_miss="error")(jit(add))
    again[grid](x, out, n=100)
    assert again.best_config == kernel.best_config


def test_pruning_and_hooks_work_as_in_triton(jit, device):
    hooked = []
    pruning = {
        "early_config_prune": lambda configs, named, **kwargs: [c for c in configs if c.kwargs["BLOCK"] <= named["n"]],
        "perf_model": lambda BLOCK, **others: -BLOCK,
        "top_k": 1,
    }
    space = configs(128, 32, 16, 64, pre_hook=lambda named: named["out"].zero_())
    hook = lambda named, reset_only=False: hooked.append((named["BLOCK"], reset_only))  # noqa: E731
    kernel = kg.autotune(space, key=["n"], prune_configs_by=pruning, pre_hook=hook)(jit(add))
    x, out = arrays(device)
    for _ in range(2):
        kernel[grid](x, out, 100)
    assert torch.equal(out, x)
    assert [trial.config["BLOCK"] for trial in kernel.last_result.trials] == [32, 64]
    assert [reset_only for _, reset_only in hooked].count(True) == hooked[-1][1] == 1


def test_heuristics_go_above_or_below(jit, device):
    heuristics, tuned = triton.heuristics({"BUG": lambda named: 1}), kg.autotune(configs(64, 128), key=["n"])
    for kernel in (heuristics(tuned(jit(add))), tuned(heuristics(jit(add)))):
        x, out = arrays(device)
        kernel[grid](x, out, 100)
        assert torch.equal(out, x + 2)


def test_a_launcher_and_kg_tune_take_triton_configs(jit, device):
    kernel = jit(add)

    @kg.autotune(configs(8, 16, 32, 256, 512))
    def launcher(x, BLOCK):
        kernel[grid](x, out := torch.zeros_like(x), len(x), BLOCK)
        return out

    x, out = arrays(device)
    assert torch.equal(launcher(x), x)
    assert {trial.status for trial in launcher.last_result.trials} == {"ok"}
    assert kg.tune(kernel, {"BLOCK": [64]}, (x, out, 100), grid=grid).best == {"BLOCK": 64}


def test_an_edit_to_a_kernel_that_is_called_changes_the_source(tmp_path, monkeypatch):
    from kgauge.tuner.candidates.sources import source_of

    def digest(name, factor):
        text = f"import triton\n@triton.jit\ndef inner(x):\n    return x * {factor}\n"
        (tmp_path / f"{name}.py").write_text(text + "@triton.jit\ndef outer(x):\n    inner(x)\n")
        importlib.invalidate_caches()
        return source_of([importlib.import_module(name).outer])

    monkeypatch.syspath_prepend(tmp_path)
    assert digest("kernels_a", 2) == digest("kernels_b", 2) != digest("kernels_c", 3)
    assert "triton" in digest("kernels_d", 2).packages


def test_a_kernel_can_be_isolated(jit, device):
    x, out = arrays(device)
    space = [*configs(64), triton.Config({"BLOCK": 64, "BUG": 1})]
    result = kg.tune(jit(add), space, (x, out, 100), grid=grid, isolate=True)
    assert [trial.status for trial in result.trials] == ["ok", "wrong"]


def bump(source, target, rows, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK
    target.store([at, 0], source.load([at, 0]) + tl.full((BLOCK, 64), 1, tl.float32))


def with_descriptors(device):
    from triton.tools.tensor_descriptor import TensorDescriptor

    def hook(named):
        named["source"].block_shape = named["target"].block_shape = [named["BLOCK"], 64]

    x, y = torch.rand(2, 256, 64, device=device)
    tuned = kg.autotune(configs(8, 16, 32, 64, pre_hook=hook), key=["rows"])(triton.jit(bump))
    return tuned, (*(TensorDescriptor.from_tensor(t, [1, 16]) for t in (x, y)), 256)


@pytest.mark.gpu
def test_a_hook_sets_a_descriptors_block_shape():
    tuned, (source, target, rows) = with_descriptors("cuda")
    tuned[lambda meta: (rows // meta["BLOCK"],)](source, target, rows)
    assert torch.equal(target.base, source.base + 1)
    assert {trial.status for trial in tuned.last_result.trials} == {"ok"}


@pytest.fixture
def compiling_only(monkeypatch, tmp_path):
    """Triton's real compiler, for a GPU that is not there."""
    from triton.backends.compiler import GPUTarget

    pytest.importorskip("triton", "3.5", reason="compiling in other threads came with Triton 3.5")
    without_gpu = SimpleNamespace(
        get_current_device=int, get_current_stream=int, get_current_target=lambda: GPUTarget("cuda", 90, 32)
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", without_gpu)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_INTERPRET", "0")


def test_a_launchers_kernels_are_compiled_in_other_threads(compiling_only, monkeypatch):
    from kgauge.tuner.candidates.triton import _compile_by_rehearsal

    kernel, threads = triton.jit(add), []
    listener = lambda **compiled: threads.append(threading.current_thread())  # noqa: E731
    monkeypatch.setattr(triton.knobs.compilation, "listener", listener)

    def rehearse(config):
        with contextlib.suppress(Exception):  # as the tuner does, whose trial meets the error again
            kernel.warmup(*arrays("cpu"), 100, grid=grid, **config)

    _compile_by_rehearsal([{"BLOCK": 32}, {"BLOCK": 64}], rehearse)
    assert len(threads) == len(kernel.device_caches[0][0]) == 2 and threading.current_thread() not in threads


def test_each_config_is_compiled_with_its_own_hooks_block_shape(compiling_only):
    tuned, args = with_descriptors("cpu")
    plain = [config.all_kwargs() for config in tuned.configs]
    assert tuned._tunable.build_all(plain, args, {"grid": (1,)}, None) == [None] * 4
    compiled = list(tuned.fn.device_caches[0][0].values())
    shapes = [kernel.src.signature["source"].replace(" ", "") for kernel in compiled]
    assert shapes == [f"tensordesc<fp32[{block},64]>" for block in (8, 16, 32, 64)]
    assert tuned.warmup(*args, grid=(1,)) == compiled
