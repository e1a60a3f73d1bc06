import gc
import threading
import weakref

import numpy as np
import pytest
import torch

import kgauge as kg
from kgauge.verify import snapshots

from virtual_clock import pause

SCALE = """
#include <kgauge/ptx.cuh>
extern "C" __global__ void scale(const float* x, float* out, int n) {
  static_assert(FACTOR != 0, "no such factor");
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const unsigned long long start = kg::global_time_ns();
  while (i == 0 && kg::global_time_ns() - start < WAIT_US * 1000ull) {}
  if (i < n) out[i] = FACTOR * x[i];
}
"""


def statuses(result):
    return {next(iter(trial.config.values())): trial.status for trial in result.trials}


def test_the_fastest_wins_and_its_margins_have_intervals(monkeypatch):
    monkeypatch.setattr("kgauge.tuner.race.racing._PATIENCE_S", 60)
    result = kg.tune(pause, {"ms": [8, 0, 2, 12]}, check=False)
    assert (result.best, result.platform) == ({"ms": 0}, "sim")
    assert (result.over_runner_up.config, result.over_default.config) == ({"ms": 2}, {"ms": 8})
    for margin in (result.over_runner_up, result.over_default):
        assert 1 < margin.speedup_ci[0] <= margin.speedup <= margin.speedup_ci[1] < np.inf
        assert margin.verdict == "faster"
    assert [trial.median_us for trial in result.trials if trial.config == {"ms": 2}] == [pytest.approx(2000, abs=10)]
    samples = {trial.config["ms"]: trial.samples for trial in result.trials}
    assert samples[12] < samples[0]
    assert "not a GPU time" in str(result)


def test_a_kernel_is_tuned_through_its_defines_and_launch_shape(backend, monkeypatch):
    def launch(kernel, *args, real=kg.Kernel.launch, **options):
        real(kernel, *args, **options)
        pause(int(kernel.defines["WAIT_US"]) / 1e3)

    if not backend.gpu:  # the virtual clock does not see a kernel spin
        monkeypatch.setattr(kg.Kernel, "launch", launch)
    x, out = backend.put(np.arange(100, dtype=np.float32)), backend.put(np.zeros(100, np.float32))
    configs = [(2, 3000, 32), (2, 0, 64), (3, 0, 32), (0, 0, 32), (2, 0, 2048)]
    space = [{"FACTOR": factor, "WAIT_US": wait, "block": block} for factor, wait, block in configs]
    result = kg.tune(kg.Kernel(SCALE, "scale"), space, (x, out, 100), grid=lambda c, x, out, n: -(-n // c["block"]))
    assert result.best == space[1]
    assert [next(t.status for t in result.trials if t.config == c) for c in space] == [
        "ok",
        "ok",
        "wrong",
        "failed",
        "failed",
    ]
    assert any("no such factor" in trial.message for trial in result.trials)
    assert not backend.get(out).any()


@pytest.mark.parametrize("writes", [None, ["out"], [1]])
@pytest.mark.parametrize("holds_the_answer", [False, True])
def test_a_candidate_that_writes_nothing_or_too_little_is_wrong(backend, writes, holds_the_answer):
    def double(x, out, how):
        end = {"all": 64, "nothing": 0, "most": 63}.get(how)
        if how == "adds":
            out += 2 * x
        else:
            out[:end] = 2 * x[:end]

    values = np.arange(64, dtype=np.float32)[::-1]
    x, out = backend.put(values), backend.put(values * 2 * holds_the_answer)
    result = kg.tune(double, {"how": ["all", "nothing", "most", "adds"]}, (x, out), writes=writes)
    assert statuses(result) == {"all": "ok", "nothing": "wrong", "most": "wrong", "adds": "wrong"}
    np.testing.assert_array_equal(backend.get(out), values * 2 * holds_the_answer)
    np.testing.assert_array_equal(backend.get(x), values)


def test_a_stale_answer_in_an_output_that_is_written_in_part_does_not_pass():
    def head(x, out, how):
        out[: 4 * (how == "writes")] = x[: 4 * (how == "writes")]

    x = np.arange(8.0) + 1
    assert statuses(kg.tune(head, {"how": ["writes", "idle"]}, (x, x.copy()))) == {"writes": "ok", "idle": "wrong"}


def test_a_stale_integer_output_is_found_and_an_unverifiable_one_is_reported():
    def largest(x, out, how):
        out[: how == "writes"] = x.argmax()

    space = {"how": ["writes", "idle"]}
    assert statuses(kg.tune(largest, space, (np.arange(4.0), np.array([3])))) == {"writes": "ok", "idle": "wrong"}
    assert "No result was checked" in kg.tune(largest, space, (np.zeros(4), np.array([0])), writes=["out"]).warnings[0]


@pytest.mark.parametrize("step", [1, 5])
def test_an_input_may_overlap_an_output(step):
    x = np.arange(5.0)
    kg.autotune({"n": [1, 2]})(lambda source, out, n: np.add(source, step, out=out))(x[:4], x[1:])
    assert x.tolist() == [0, step, 1 + step, 2 + step, 3 + step]


def test_a_poisoned_bool_is_not_true(backend):
    def mark(out, how):
        out[: 4 * (how == "writes")] = True

    result = kg.tune(mark, {"how": ["writes", "idle"]}, (backend.put(np.ones(4, bool)),))
    assert statuses(result) == {"writes": "ok", "idle": "wrong"}


def test_recycled_memory_with_the_right_answer_does_not_pass(backend):
    def double(x, how):
        library = torch if torch.is_tensor(x) else np
        out = library.empty_like(x)
        if how == "writes":
            library.multiply(x, 2, out=out)
        return out

    result = kg.tune(double, {"how": ["writes", "idle"]}, (backend.put(np.arange(64.0)),))
    assert statuses(result) == {"writes": "ok", "idle": "wrong"}


def test_a_returned_buffer_is_an_output_and_a_returned_constant_is_left_alone():
    buffer, constant = np.zeros(8), np.arange(8.0) * 2

    def double(x, how):
        if how == "writes":
            buffer[:] = 2 * x
        return {"constant": constant, "new": 2 * x}.get(how, buffer)

    result = kg.tune(double, {"how": ["writes", "idle", "constant", "new"]}, (np.arange(8.0),))
    assert statuses(result) == {"writes": "ok", "idle": "wrong", "constant": "ok", "new": "ok"}
    np.testing.assert_array_equal(constant, np.arange(8.0) * 2)


IN_PLACE = {
    "scale": lambda x: np.multiply(x, 2, out=x),
    "relu": lambda x: np.maximum(x, 3, out=x),
    "sort": lambda x: x.sort(),
}


@pytest.mark.parametrize("update", IN_PLACE.values(), ids=IN_PLACE)
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_an_argument_that_is_read_and_written_is_never_poisoned(update, dtype):
    seen, original = [], np.array([5, 1, 4, 2], dtype)

    def candidate(x, variant):
        seen.append(x.copy())
        update(x)

    x = original.copy()
    assert set(statuses(kg.tune(candidate, {"variant": [0, 1]}, (x,))).values()) == {"ok"}
    np.testing.assert_array_equal(x, original)
    assert len(seen) > 2 and all((values >= 0).all() for values in seen)
    assert sum((values != original).any() for values in seen) <= 2


def test_restore_value_shows_an_argument_only_its_own_values():
    def candidate(x, variant):
        assert (x == 1).all()
        x += 1

    result = kg.tune(candidate, {"variant": [0, 1]}, (np.ones(4),), restore_value=["x"])
    assert statuses(result) == {0: "ok", 1: "ok"}


def test_scratch_is_restored_and_not_checked_and_other_strays_are_wrong():
    def candidate(x, out, work, n):
        out[:] = x
        work[:n] = n

    args = np.ones(4), np.zeros(4), np.zeros(4)
    loose = kg.tune(candidate, {"n": [0, 2]}, args)
    assert statuses(loose) == {0: "ok", 2: "wrong"}
    assert "changes work" in loose.trials[1].message
    assert statuses(kg.tune(candidate, {"n": [1, 2]}, args, scratch=["work"])) == {1: "ok", 2: "ok"}
    assert not args[2].any()


@pytest.mark.parametrize(
    "reference",
    [lambda x, out: 2 * x, lambda x, out: out.__setitem__(..., 2 * x), np.arange(8.0) * 2],
    ids=["returns", "writes", "value"],
)
def test_a_reference_overrules_the_default(reference):
    def candidate(x, out, factor):
        if factor:
            out[:] = factor * x

    result = kg.tune(candidate, {"factor": [0, 3, 2]}, (np.arange(8.0), np.zeros(8)), reference=reference)
    assert (statuses(result), result.over_default) == ({0: "wrong", 3: "wrong", 2: "ok"}, None)


@pytest.mark.parametrize(
    "check",
    [kg.close(atol=0.5), lambda a, b: abs(a - b).max() < 0.5, lambda a, b: np.testing.assert_allclose(a, b, 0.5)],
)
def test_the_check_is_the_callers(check):
    result = kg.tune(lambda x, error: x + error, {"error": [0, 0.25, 1]}, (np.ones(4),), check=check)
    assert statuses(result) == {0: "ok", 0.25: "ok", 1: "wrong"}


def test_a_check_gets_the_written_array_where_a_launch_returns_its_handle():
    def launch(out, value):
        out.fill(value)
        return object()

    result = kg.tune(launch, {"value": [1, 1.01, 2]}, (np.zeros(2),), check=lambda a, b: np.allclose(a, b, 0.1))
    assert statuses(result) == {1: "ok", 1.01: "ok", 2: "wrong"}


def test_random_results_and_absent_ones_are_not_passed_off_as_checked():
    with pytest.raises(kg.TuneError, match="same result twice"):
        kg.tune(lambda n: np.random.default_rng().random(9), {"n": [1, 2]})
    assert "No result was checked" in kg.tune(pause, {"ms": [0]}).warnings[0]


def test_a_set_up_that_draws_new_inputs_does_not_upset_the_check():
    x, rng = np.ones(8), np.random.default_rng(0)
    result = kg.tune(lambda x, n: x * 2, {"n": [1, 2, 3]}, (x,), writes=(), setup=lambda: rng.random(out=x))
    assert set(statuses(result).values()) == {"ok"}
    assert (x == 1).all()


def test_an_argument_that_writes_leaves_out_is_reported():
    with pytest.raises(kg.TuneError, match="changed x, which writes= leaves out"):
        kg.tune(lambda x, n: x.fill(n), {"n": [1]}, (np.zeros(4),), writes=())


def test_read_only_arguments_are_not_cloned_on_the_device(monkeypatch):
    on_device, save = [], snapshots.SavedArray.__init__

    def spy(self, array, **options):
        on_device.extend([array.size] * options.get("on_device", True))
        save(self, array, **options)

    monkeypatch.setattr(snapshots.SavedArray, "__init__", spy)
    for writes in (None, ["out"]):
        args = np.ones(1000), np.zeros(4)
        kg.tune(lambda weights, out, n: np.add(out, weights[:4], out=out), {"n": [1, 2]}, args, writes=writes)
    assert on_device == [4]


@pytest.mark.gpu
def test_read_only_arguments_cost_no_gpu_memory():
    weights, out = torch.ones(1 << 26, device="cuda"), torch.zeros(64, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kg.tune(lambda weights, out, n: out.add_(weights[:64]), {"n": [1, 2]}, (weights, out))
    assert torch.cuda.max_memory_allocated() - before < 1 << 20


@pytest.mark.gpu
@pytest.mark.parametrize("side_us", [60, 2000])
def test_work_on_a_side_stream_does_not_win_by_hiding(side_us):
    kernel, side = kg.Kernel(SCALE, "scale", defines={"FACTOR": 2}), torch.cuda.Stream()
    waits = {us: kernel.with_defines({"WAIT_US": us}) for us in (20, 30, side_us)}

    def candidate(x, out, how):
        waits[20 if how == "quick" else 30].launch(1, 32, x, out, 32)
        if how == "hidden":
            waits[side_us].launch(1, 32, x, out, 0, stream=side)

    x = torch.ones(32, device="cuda")
    result = kg.tune(candidate, {"how": ["quick", "hidden"]}, (x, torch.empty_like(x)))
    assert result.best == {"how": "quick"}
    assert result.trials[1].median_us > 0.9 * side_us


def test_builds_run_side_by_side_and_a_late_failure_costs_one_trial():
    meeting = threading.Barrier(2, timeout=30)

    def build(config):
        if config["n"] == 29:
            raise RuntimeError("ptxas ran out of registers")
        if config["n"] == 0 or not met:
            meeting.wait()
            met.append(True)

    met = []
    result = kg.tune(lambda n: 1, {"n": range(30)}, build=build)
    assert statuses(result) == {**dict.fromkeys(range(29), "ok"), 29: "failed"}
    assert "RuntimeError: ptxas" in result.trials[-1].message


def test_if_nothing_is_ok_the_error_lists_the_causes():
    with pytest.raises(kg.TuneError, match=r"(?s)n=0: failed: ZeroDivisionError.*n=1: wrong: 1 of 1 values differ"):
        kg.tune(lambda n: 1 / n, {"n": [0, 1]}, reference=5.0)


def test_a_default_that_fails_is_reported():
    result = kg.tune(lambda n: n // n, {"n": [0, 1]})
    assert result.best == {"n": 1}
    assert "checked against n=1 instead" in result.warnings[0]


def test_a_candidate_that_fails_during_the_race_drops_out():
    calls = []

    def candidate(ms):
        calls.append(ms)
        if ms == 0 and calls.count(0) > 12:
            raise RuntimeError("worn out")
        pause(ms)

    result = kg.tune(candidate, {"ms": [1, 0]}, check=False)
    assert (result.best, statuses(result)[0]) == ({"ms": 1}, "failed")


def test_budgets_constraints_and_the_default_hold_in_a_large_space():
    space, default = {name: range(10) for name in "abcdefghi"}, {"a": 4, "b": 77}
    options = {"default": default, "constraint": lambda config, x: config["a"] <= len(x)}
    result = kg.tune(lambda x, **config: x, space, (np.ones(4),), max_trials=30, **options)
    assert len(result.trials) == 30
    assert result.trials[0].config == {**dict.fromkeys(space, 0), **default}
    assert all(trial.config["a"] <= 4 for trial in result.trials)
    assert 1 < len(kg.tune(lambda **config: pause(5), space, max_time_s=0.3).trials) < 15


def test_an_interrupted_run_resumes_and_leaves_the_arguments_alone():
    def candidate(x, log, n):
        x += 1
        log.seen.add(n)
        pause(3 * (n > 0))
        if len(log.seen) == log.stop_at:
            raise KeyboardInterrupt

    class Log:
        def __init__(self, stop_at):
            self.seen, self.stop_at = set(), stop_at

    x = np.zeros(4)
    with pytest.raises(KeyboardInterrupt):
        kg.tune(candidate, {"n": range(20)}, (x, Log(15)))
    assert not x.any()
    result = kg.tune(candidate, {"n": range(20)}, (x, second := Log(None)))
    assert len(result.trials) == 20
    assert len(second.seen) <= 6 + 2  # those that were left, the default and the runner-up


def test_no_array_waits_for_the_garbage_collector():
    x = np.zeros(4)
    alive = weakref.ref(x)
    gc.disable()
    try:
        kg.tune(lambda x, n: np.add(x, 1, out=x), {"n": [1, 2, 3]}, (x,), reference=lambda x: x + 1)
        del x
        assert alive() is None
    finally:
        gc.enable()


def test_trials_do_not_add_to_a_tensors_history():
    leaf = torch.ones(4, requires_grad=True)
    hidden = leaf * 1
    kg.autotune({"n": [1, 2]})(lambda x, n: x.mul_(3))(hidden)
    hidden.sum().backward()
    assert leaf.grad.tolist() == [3] * 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_trails": 3}, "Did you mean max_trials"),
        ({"writes": ["y"]}, "The call has: x"),
        ({"executor": "dask"}, "ray, distributed"),
        ({"timeout_s": 1}, "isolate=True"),
        ({"timer": "sundial"}, "Unknown timer"),
        ({"default": {"m": 1}}, "not in the space"),
        ({"grid": 1}, "option for a kg.Kernel"),
        ({"kwargs": {"n": 1}}, "n is tuned"),
    ],
)
def test_bad_options_are_explained(options, words):
    with pytest.raises(kg.InputError, match=words):
        kg.tune(lambda x, n: x, {"n": [1]}, (np.ones(2),), **options)


def test_a_winner_that_is_right_only_at_first_is_wrong():
    calls = []

    def candidate(x, tires):
        calls.append(tires)
        pause(1 - tires / 2)
        return x * (2 if calls.count(True) < 10 or not tires else 3)

    result = kg.tune(candidate, {"tires": [False, True]}, (np.ones(4),))
    assert (result.best, statuses(result)[True]) == ({"tires": False}, "wrong")
    assert "right at first" in result.trials[1].message


def test_many_wrong_configs_get_a_warning_that_names_the_array_and_the_option():
    def candidate(x, out, partial, block, spoils=False):
        out[:] = 2 * x + (spoils and block == 8)
        partial[: len(x) // block] = x.reshape(-1, block).sum(1)

    args, space = (np.arange(8.0), np.zeros(8), np.zeros(8)), {"block": [1, 2, 4, 8]}
    (warning,) = kg.tune(candidate, space, args).warnings
    assert warning.startswith("3 of 4 configs") and "scratch=['partial']" in warning
    excused = kg.tune(candidate, space, args, kwargs={"spoils": True}, scratch=["partial"])
    assert (list(statuses(excused).values()), excused.warnings) == (["ok", "ok", "ok", "wrong"], ())
