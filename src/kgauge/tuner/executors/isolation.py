"""A spawned worker on this machine. Run as a module, this is that worker."""

import contextlib
import ctypes
import multiprocessing.connection
import os
import resource
import signal
import subprocess
import sys

from kgauge.tuner.executors.remote import RemoteWorker, Service, WorkerLost

_PR_SET_PDEATHSIG = 1


class _Process:
    def __init__(self) -> None:
        self.task_id: bytes | None = None
        self._connection, theirs = multiprocessing.connection.Pipe()
        # Not multiprocessing's spawn, which would run the caller's script again.
        command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)}
        with theirs:
            self._process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], process_group=0
            )

    def exchange(self, request: bytes, timeout_s: float) -> bytes:
        try:
            self._connection.send_bytes(request)
            if not self._connection.poll(timeout_s):
                raise WorkerLost("timeout", f"it did not finish in {timeout_s:g} s")
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
        status = self._process.returncode or 0
        ending = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        raise WorkerLost("crashed", f"the worker {ending}")

    def end(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)  # with any compiler that it has started
        self._process.wait()  # the driver takes a kernel off the GPU only when its process has gone
        self._connection.close()


class SpawnedWorkers:
    width = attempts = 1

    def acquire(self, task_id: bytes) -> RemoteWorker:
        return _Process()

    def release(self, worker: _Process, *, lost: bool) -> None:
        worker.end()

    def close(self) -> None:
        """Each worker ends when it is released."""


def _serve(descriptor: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a hung worker must not outlive a killed caller
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.set_inheritable(descriptor, False)
    connection, service = multiprocessing.connection.Connection(descriptor), Service()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            reply = service.answer(connection.recv_bytes())
            sys.stdout.flush()
            connection.send_bytes(reply)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
