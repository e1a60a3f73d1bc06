"""Starts a Ray cluster with two pretend GPUs, and tunes on it. test_clusters.py runs this, and sets its guards."""

import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

from virtual_clock import pause, timing_out_only

HOME = Path.home()
# Without this file, Ray asks cloud metadata addresses at start-up, even with usage statistics off.
assert HOME.name.startswith("kgauge-ray-") and (HOME / "ray_bootstrap_config.yaml").read_text() == "{}"
assert os.environ["RAY_USAGE_STATS_ENABLED"] == os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"

BENCHMARKS = """
import numpy as np, kgauge as kg
from virtual_clock import pause

@kg.autotune({"ms": [3, 0]}, on_miss="error")
def double(x, ms):
    pause(ms)
    return x * 2

@kg.axes(size=[2, 3, 4])
def bench_double(size):
    return kg.Case(double, args=(np.ones(size),))
"""


def raise_loopback():
    """A new network namespace has only a loopback interface, which is down."""
    set_flags, up_loopback_running = 0x8914, 0x49
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up_loopback_running))


def increment(x, folder, how):
    gpu = os.environ["CUDA_VISIBLE_DEVICES"]
    with open(f"{folder}/calls", "a") as log:
        print(how, gpu, file=log)
    if how == "killed once" and not os.path.exists(f"{folder}/killed"):
        open(f"{folder}/killed", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "hang":
        time.sleep(600)
    pause(0 if how == "quick" else 20)
    x += 2 if how == "wrong" else 1


def calls_in(folder):
    return [line.rsplit(" ", 1) for line in (folder / "calls").read_text().splitlines()]


def scenario(address):
    import numpy as np

    import kgauge as kg
    from kgauge.tuner.executors import ray, remote
    from kgauge.tuner.store.directory import Store

    found = {}
    remote._Line.call = timing_out_only({"how": "hang"})
    (first := HOME / "first").mkdir()
    hows = ["default", "killed once", "wrong", "hang", "quick", *(f"slow {n}" for n in range(8))]
    result = kg.tune(increment, {"how": hows}, (x := np.zeros(4), str(first)), executor="ray", timeout_s=2)
    found["best"], found["untouched"] = result.best["how"], not x.any()
    found["statuses"] = {trial.config["how"]: trial.status for trial in result.trials}
    found["killed"], found["gpus"] = (first / "killed").exists(), sorted({gpu for _, gpu in calls_in(first)})
    raced = sum(trial.samples for trial in result.trials if trial.samples > 3)
    found["race gpus"] = len({gpu for _, gpu in calls_in(first)[-raced:]})

    (file := HOME / "bench_on_ray.py").write_text(BENCHMARKS)
    command = [sys.executable, "-m", "kgauge", "tune", "run", file, "--ray", address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    found["command"] = done.returncode or done.stdout.count(" tuned "), done.stderr[-2000:] * bool(done.returncode)
    found["stored"] = [entry.config for entry in Store().entries()]

    real = ray.gpu_here
    ray.gpu_here = lambda name: real(name) if os.environ["CUDA_VISIBLE_DEVICES"] == "1" else "another model"
    (second := HOME / "second").mkdir()
    kg.tune(increment, {"how": hows[4:]}, (x, str(second)), executor="ray")
    found["gpus of the right model"] = sorted({gpu for _, gpu in calls_in(second)})
    return found


if __name__ == "__main__":
    if "--own-network" in sys.argv:
        raise_loopback()
    import ray

    options = {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "_temp_dir": str(HOME / "r")}
    cluster = ray.init("local", num_cpus=1, num_gpus=2, object_store_memory=80 << 20, log_to_driver=False, **options)
    try:
        (HOME / "found.json").write_text(json.dumps(scenario(cluster.address_info["gcs_address"])))
    finally:
        ray.shutdown()
