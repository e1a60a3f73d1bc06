"""What timing does to the process around it: its random numbers, its threads and its ranks."""

import concurrent.futures
import json
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import kgauge as kg
from kgauge.cupti import library
from kgauge.runtime.bounded import once

from processes import run_python

WAYS = {
    "bench": lambda fn, args: kg.bench(fn, args, max_time_s=0),
    "compare": lambda fn, args: kg.compare({"a": fn, "b": fn}, args, check=kg.close(), max_time_s=0),
    "tune": lambda fn, args: kg.tune(fn, {"n": [1, 2]}, args),
    "tune, unchecked": lambda fn, args: kg.tune(fn, {"n": [1, 2]}, args, check=False),
}


def draws(device, numpy, legacy, python, own, n=0):
    defaults = random.random(), np.random.rand(), torch.rand(1).item(), torch.rand(1, device=device).item()
    return [*defaults, numpy.random(), legacy.rand(), python.random(), torch.rand(1, generator=own).item()]


def seeded(device):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(1)
    return (
        device,
        np.random.default_rng(2),
        np.random.RandomState(3),
        random.Random(4),
        torch.Generator().manual_seed(5),
    )


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_seeded_program_draws_the_same_numbers_afterwards(device, way):
    expected = draws(*seeded(device))
    way(draws, args := seeded(device))
    assert draws(*args) == expected


def test_the_call_that_tunes_computes_what_a_hit_does(device, tmp_path):
    tuned = kg.autotune({"n": [1, 2]}, store=tmp_path)(draws)
    assert tuned(*seeded(device)) == tuned(*seeded(device)) == draws(*seeded(device))


def test_threads_that_ask_at_once_get_one_value():
    made, start, twice = [], threading.Barrier(4), threading.Event()

    @once
    def make(key):
        made.append(key)
        twice.set() if made[1:] else twice.wait(0.1)
        return object()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: (start.wait(60), make("a"))[1], range(4)))) == 1
    assert make("b") is not make("a") and made == ["a", "b"]


THREADS = """
import concurrent.futures, sys, threading, numpy as np, kgauge as kg
sys.setswitchinterval(1e-5)

@kg.autotune({"parts": [1, 2]}, store=sys.argv[1])
def bump(x, parts):
    x += 1

def work(n):
    x = np.zeros(n)
    start.wait()
    bump(x)
    kg.bench(x.sum, max_time_s=0)
    return x.mean().item()

start = threading.Barrier(4)
print(list(concurrent.futures.ThreadPoolExecutor(4).map(work, [8, 8, 16, 32])))
"""


def test_threads_that_load_cuptis_callbacks_at_once_share_one_copy(tmp_path):
    (source := tmp_path / "counter.c").write_text("static int calls; int count(void) { return ++calls; }")
    start = threading.Barrier(3)

    def count(_):
        start.wait()
        return library.load_callbacks(source, "A test")

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert [loaded.count() for loaded in pool.map(count, range(3))] == [1, 2, 3]


def test_threads_can_make_a_processs_first_call(tmp_path):
    assert run_python("-c", THREADS, tmp_path, timeout=120).stdout.strip() == "[1.0, 1.0, 1.0, 1.0]"


def test_ranks_make_the_same_calls_and_report_the_slowest(tmp_path):
    def run(rank):
        script = Path(__file__).with_name("group_scenario.py")
        done = run_python(script, rank, tmp_path / "meeting", env={"GLOO_SOCKET_IFNAME": "lo"}, timeout=200)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, range(2))
    assert first == second
    assert [first[name][0] for name in ("plain", "rotate", "sustained")] == [5000] * 3
    assert first["verdicts"] == ["same", "faster", "wrong", "same"]
    assert first["difference"].startswith("on rank 1")
    assert first["doubts"] == ["ignores_inputs"]
    assert first["only one rank writes"] == [False, False, True]
    assert first["raises in call 0"] and first["raises in call 5"]


def test_a_group_must_be_one():
    with pytest.raises(kg.InputError, match="process group"):
        kg.bench(int, group=[0, 1])
