import concurrent.futures
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import kgauge as kg

from processes import ROOT, run_python

HERE = Path(__file__).parent
needs_ray = pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs Ray")


def can_leave_the_network():
    return shutil.which("unshare") and subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode == 0


@needs_ray
def test_a_ray_cluster_shares_the_work_and_survives_a_killed_and_a_hung_worker():
    with tempfile.TemporaryDirectory(prefix="kgauge-ray-", dir="/tmp") as home:  # short, for Ray's socket paths
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        environment |= {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        environment |= {
            "PYTHONPATH": f"{ROOT / 'src'}:{ROOT / 'tests'}",
            "COLUMNS": "200",
            "CUDA_VISIBLE_DEVICES": "0,1",
        }
        command = [sys.executable, HERE / "ray_scenario.py"]
        command = ["unshare", "-rn", *command, "--own-network"] if can_leave_the_network() else command
        with open(log := Path(home, "log"), "w") as output:
            process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, process_group=0)
        try:
            assert process.wait(240) == 0, log.read_text()[-4000:]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        found = json.loads(Path(home, "found.json").read_text())
    statuses = found.pop("statuses")
    assert {how: status for how, status in statuses.items() if status != "ok"} == {"wrong": "wrong", "hang": "timeout"}
    assert len(statuses) == 13
    assert found == {
        "best": "quick",
        "untouched": True,
        "killed": True,
        "gpus": ["0", "1"],
        "race gpus": 1,
        "command": [3, ""],
        "stored": [{"ms": 0}] * 3,
        "gpus of the right model": ["1"],
    }


@pytest.fixture
def unstartable_ray(monkeypatch):
    """Ray, with every way to start or reach a cluster replaced by a failure."""
    import ray

    for name in ("init", "remote", "cluster_resources"):
        monkeypatch.setattr(ray, name, lambda *args, **kwargs: pytest.fail("Ray was used"))
    monkeypatch.setattr("socket.create_connection", lambda *args: pytest.fail("a connection was tried"))


@needs_ray
def test_kgauge_never_starts_a_cluster(unstartable_ray):
    from kgauge.tuner.executors.ray import connection_to

    with pytest.raises(kg.SetupError, match="a cluster that you have started"):
        kg.tune(lambda n: n, {"n": [1]}, executor="ray")
    for address in ("local", "auto", "", ":6379"):
        with pytest.raises(kg.InputError, match="HOST:PORT"), connection_to(address):
            pass


def test_two_ranks_split_the_candidates_and_always_agree(tmp_path):
    def run(rank):
        environment = {"KGAUGE_CACHE_DIR": str(tmp_path / f"rank{rank}"), "GLOO_SOCKET_IFNAME": "lo"}
        done = run_python(HERE / "rank_scenario.py", rank, tmp_path / "meeting", env=environment, timeout=120)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, range(2))
    shares = first.pop("screened"), second.pop("screened")
    assert sorted(shares[0] + shares[1]) == [0, *range(12)]  # each checks against its own run of the default
    assert min(map(len, shares)) > 1
    assert first == second
    assert first["tune"][1] == 12
    assert first["stored by each"] == first["autotune"]
    assert first["one has it"] == first["one has it, serving"] == [{"n": 2}, True]
    assert first["late"] == {"n": 1}


def test_ranks_need_a_process_group():
    with pytest.raises(kg.SetupError, match="init_process_group"):
        kg.tune(lambda n: n, {"n": [1]}, executor="distributed")
