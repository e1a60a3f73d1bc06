"""Counts what each instruction does, by repeating a launch in a child process, on copies of its memory.

CUPTI 13.0 counts only one launch in a process's life, so each kernel gets a child of its own. And if a patched kernel
crashes, the user's context is not the one that is lost.
"""

import contextlib
import ctypes
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from kgauge.counters.source.recording import SASS_METRICS, Counts
from kgauge.cupti import library, sass_metrics
from kgauge.cupti.capture import MemoryCopy
from kgauge.errors import KgaugeError
from kgauge.runtime.compile.cache import Artifact
from kgauge.runtime.cuda import driver
from kgauge.runtime.cuda.function import CudaFunction
from kgauge.runtime.cuda.platform import CudaPlatform
from kgauge.runtime.platform import LaunchConfig

Outcome = dict[int, Counts] | str  # by the instruction's offset; or why there are none

_CHILD = (sys.executable, "-P", "-m", __name__)
_START_S, _SLOWDOWN = 20, 1000  # a patched copy ran 70 times slower
_FAILED = "repeating it in a child process failed: "
_POINTER_BYTES, _LAZY_PEER_ACCESS = 8, 1


class Repeat(NamedTuple):
    cubin: bytes
    symbol: str
    config: LaunchConfig
    arguments: tuple[bytes, ...]
    copies: tuple[MemoryCopy, ...]
    duration_us: float


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_uint8 * 64),)


def _start_child() -> "subprocess.Popen[bytes]":
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"}
    pipe = subprocess.PIPE
    return subprocess.Popen(_CHILD, stdin=pipe, stdout=pipe, stderr=pipe, env=environment)


class InstructionCounter:
    """Each child is started ahead of time, so that it is ready when there is work for it."""

    def __init__(self, platform: CudaPlatform) -> None:
        self._platform, self._children = platform, [_start_child()]

    def close(self) -> None:
        while self._children:
            _end(self._children.pop())

    def count(self, jobs: Sequence[Repeat]) -> list[Outcome]:
        outcomes = []
        for number, job in enumerate(jobs, 1):
            if number < len(jobs):
                self._children.append(_start_child())
            outcomes.append(self._ask(self._children[0], job))
            _end(self._children.pop(0))
        return outcomes

    def _ask(self, child: "subprocess.Popen[bytes]", job: Repeat) -> Outcome:
        try:
            question = pickle.dumps((self._platform.bus_id, job, [_export(copy.address) for copy in job.copies]))
            answer, errors = child.communicate(question, _limit_s(job))
        except subprocess.TimeoutExpired:
            return f"{_FAILED}it did not end in {_limit_s(job)} s"
        except KgaugeError as error:
            return str(error).rstrip(".")
        if child.returncode:
            last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
            return _FAILED + (last_line.rstrip(".") or f"exit status {child.returncode}")
        return {offset: Counts(*values) for offset, values in pickle.loads(answer).items()}


def _limit_s(job: Repeat) -> int:
    return _START_S + int(_SLOWDOWN * job.duration_us / 1e6)


def _end(child: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(BrokenPipeError), child:
        child.kill()


def _export(address: int) -> bytes:
    cuda: Any = driver.library()
    if status := cuda.cuIpcGetMemHandle(ctypes.byref(handle := _IpcHandle()), ctypes.c_uint64(address)):
        raise driver.error_for(status, "share memory with a child process")
    return bytes(handle)


def _import(handle: bytes) -> int:
    cuda: Any = driver.library()
    address, shared = ctypes.c_uint64(), _IpcHandle.from_buffer_copy(handle)
    if status := cuda.cuIpcOpenMemHandle_v2(ctypes.byref(address), shared, _LAZY_PEER_ACCESS):
        raise driver.error_for(status, "map the copied memory")
    return address.value


def relocated(argument: bytes, copies: Sequence[MemoryCopy]) -> bytes:
    """With each pointer into a copied allocation, in a struct or a tensor map too, pointing into the copy."""
    moved = bytearray(argument)
    for at in range(0, len(argument) - _POINTER_BYTES + 1, _POINTER_BYTES):
        pointer = int.from_bytes(argument[at : at + _POINTER_BYTES], "little")
        # The first copy that holds it is the one that was made for it.
        if copy := next((copy for copy in copies if 0 <= pointer - copy.source < copy.size), None):
            moved[at : at + _POINTER_BYTES] = (pointer - copy.source + copy.address).to_bytes(_POINTER_BYTES, "little")
    return bytes(moved)


def repeat(platform: CudaPlatform, job: Repeat, handles: Sequence[bytes]) -> dict[int, list[int]]:
    """The child's work. It gives SASS_METRICS, by offset."""
    with platform.context.active():
        artifact = Artifact(job.cubin, {"symbol": job.symbol, "signature": [], "key": ""})
        function = CudaFunction(platform.context, job.symbol, artifact)
        session = sass_metrics.SassSession(int(platform.context.handle), platform.device, SASS_METRICS)
        copies = [copy._replace(address=_import(handle)) for copy, handle in zip(job.copies, handles, strict=True)]
        function.launch(job.config, [relocated(argument, copies) for argument in job.arguments], 0)
        platform.synchronize()
        if not (counts := session.take(job.symbol)):
            raise KgaugeError("CUPTI gave no counts")
    return {offset: [found[name] for name in SASS_METRICS] for offset, found in counts.items()}


def _serve() -> None:
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # a kernel may print
    api = driver.api()
    library.load()
    bus_id, job, handles = pickle.load(sys.stdin.buffer)
    signal.alarm(_limit_s(job) + 1)  # if the parent is killed, a hanging kernel must not keep the GPU
    # Only now a context, which would have disturbed the parent's measurements.
    platform = CudaPlatform(int(driver.check(api.cuDeviceGetByPCIBusId(bus_id), "find the GPU")))
    with answer:
        pickle.dump(repeat(platform, job, handles), answer)
    os._exit(0)  # the session never ends


if __name__ == "__main__":
    _serve()
