"""Trials on a Ray cluster, one actor for each GPU. kgauge connects to a cluster; it never starts one."""

import contextlib
import os
import socket
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from kgauge.errors import InputError, KgaugeError, SetupError, TuneError
from kgauge.runtime.selection import default_platform
from kgauge.tuner.executors.remote import RemoteExecutor, Service, WorkerLost
from kgauge.tuner.race.evaluator import Task, platform_for
from kgauge.tuner.session import Session, current_session

try:
    import ray
except ImportError as error:
    raise SetupError('executor="ray" needs Ray. Install it with: pip install "kgauge[ray]"') from error

_START_TIMEOUT_S, _CONNECT_TIMEOUT_S = 300.0, 10.0


def _connected() -> Any:
    """Ray's functions start a cluster of their own if none is connected, so every use goes through this."""
    if not ray.is_initialized():
        raise SetupError(
            'executor="ray" needs a cluster that you have started. Call ray.init(address=...) first, '
            "or use `kgauge tune run FILE --ray ADDRESS`."
        )
    return ray


@contextlib.contextmanager
def connection_to(address: str) -> Iterator[None]:
    # Ray takes "local" and no address as an order to start a cluster, and lets RAY_ADDRESS replace "auto".
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536 or "/" in host:
        raise InputError(
            f"{address!r} is not the address of a running Ray cluster. Use HOST:PORT, as `ray start` prints."
        )
    try:  # Ray itself would go on trying for minutes
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
        ray.init(address=address, logging_level="ERROR")
    except (OSError, RuntimeError, ValueError) as error:
        raise SetupError(f"Cannot reach a Ray cluster at {address}: {error}. Start it with `ray start`.") from error
    try:
        yield
    finally:
        ray.shutdown()


def gpu_here(platform_name: str) -> str:
    """What the calling actor's GPU is. Only actors that say the same are compared."""
    os.environ["KGAUGE_PLATFORM"] = platform_name
    try:
        return default_platform().description
    except KgaugeError as error:
        return f"no usable GPU ({error})"


class _Actor(Service):
    def identify(self, describe: Any, platform_name: str) -> str:
        return str(describe(platform_name))


class _Handle:
    def __init__(self) -> None:
        self.task_id: bytes | None = None
        self.actor = _connected().remote(num_gpus=1, num_cpus=0)(_Actor).remote(0)

    def ask(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        try:
            return _connected().get(getattr(self.actor, method).remote(*arguments), timeout=timeout_s)
        except ray.exceptions.GetTimeoutError:
            raise WorkerLost("timeout", f"it did not finish in {timeout_s:g} s") from None
        except ray.exceptions.RayError as error:
            raise WorkerLost("crashed", f"the worker died ({str(error).strip().splitlines()[0]})") from None

    def exchange(self, request: bytes, timeout_s: float) -> bytes:
        return bytes(self.ask("answer", request, timeout_s=timeout_s))

    def end(self) -> None:
        if ray.is_initialized():
            ray.kill(self.actor)


class ActorPool:
    """An actor on another model of card stays, unused, so that Ray does not offer its GPU again."""

    attempts = 2

    def __init__(self, platform_name: str, gpu: str) -> None:
        self._platform_name, self._gpu = platform_name, gpu
        self.width = int(_connected().cluster_resources().get("GPU", 0))
        if not self.width:
            raise SetupError(
                "The Ray cluster has no GPU. Start its nodes on machines that have some, or with --num-gpus."
            )
        self._changed = threading.Condition()
        self._all: list[_Handle] = []
        self._idle: list[_Handle] = []
        self._refusals: list[str] = []
        self._closed = False
        for _ in range(self.width):
            self._start()

    def _start(self) -> None:
        def identify() -> None:
            try:
                gpu = handle.ask("identify", gpu_here, self._platform_name, timeout_s=_START_TIMEOUT_S)
            except (WorkerLost, SetupError) as error:
                gpu = f"a worker that did not start: {error}"
                handle.end()
            with self._changed:
                self._idle.append(handle) if gpu == self._gpu else self._refusals.append(gpu)
                self._changed.notify_all()

        with self._changed:
            if not self._closed:
                self._all.append(handle := _Handle())
                threading.Thread(target=identify, daemon=True).start()

    def acquire(self, task_id: bytes) -> _Handle:
        with self._changed:
            self._changed.wait_for(lambda: self._idle or self._closed or len(self._refusals) == self.width)
            if self._closed:
                raise TuneError("Tuning was stopped.")
            if not self._idle:
                raise SetupError(
                    f"No GPU of the Ray cluster is a {self._gpu}, as the arguments' is. It has: "
                    f"{'; '.join(sorted(set(self._refusals)))}. Run this on a machine with the same model."
                )
            handle = next((handle for handle in self._idle if handle.task_id == task_id), self._idle[0])
            self._idle.remove(handle)
            return handle

    def release(self, worker: _Handle, *, lost: bool) -> None:
        with self._changed:
            if lost:
                worker.end()
                self._all.remove(worker)
                self._start()
            else:
                self._idle.append(worker)
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            for handle in self._all:
                handle.end()


_session_pools: dict[tuple[int, str, str], ActorPool] = {}


def _pool_for(session: Session | None, platform_name: str, gpu: str) -> Any:
    if session is None:
        return ActorPool(platform_name, gpu)
    place = id(session), platform_name, gpu
    if place not in _session_pools:
        _session_pools[place] = ActorPool(platform_name, gpu)
        session.resources.callback(lambda: _session_pools.pop(place).close())
    borrowed = {name: getattr(_session_pools[place], name) for name in ("width", "attempts", "acquire", "release")}
    return SimpleNamespace(**borrowed, close=lambda: None)  # the session closes the pool


class RayExecutor(RemoteExecutor):
    def __init__(self, task: Task) -> None:
        _connected()
        platform = platform_for(task.arrays)
        super().__init__(task, lambda: _pool_for(current_session(), platform.name, platform.description))
