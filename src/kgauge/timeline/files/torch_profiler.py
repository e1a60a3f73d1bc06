"""Reads the JSON that torch.profiler exports."""

import dataclasses
import importlib
import importlib.util
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from kgauge.compat.torch_tracing import BACKWARD_STEP
from kgauge.cupti.activity_rows import CALL, COPY, KERNEL, MEMSET, ROW, Activity
from kgauge.timeline.analysis.backward import link_backward
from kgauge.timeline.analysis.intervals import Nesting, groups, pick
from kgauge.timeline.analysis.roles import outermost, role_of, with_operators_as_kernels
from kgauge.timeline.analysis.sites import with_frame
from kgauge.timeline.recorded import AUTOGRAD_THREAD, OPERATOR, POSITION, SPAN, Operators, Place, Recorded, Site, Spans
from kgauge.timeline.zones import Span

_KINDS = {"kernel": KERNEL, "gpu_memcpy": COPY, "gpu_memset": MEMSET, "cuda_runtime": CALL, "cuda_driver": CALL}
_CALLS = re.compile("Launch|Memcpy|Memset|Synchronize|Malloc|Alloc|Free")
_FRAME, _MODULE = re.compile(r"(.*)\((\d+)\): (.*)"), "nn.Module: "
_DTYPES = {"c10::BFloat16": "BFloat16", "c10::Half": "Half", "float": "Float", "double": "Double", "long int": "Long"}
_DTYPES |= {"int": "Int", "short int": "Short", "signed char": "Char", "unsigned char": "Byte"}
_STALL_STEP_NS, _MAX_STALLS = 250_000, 1 << 20
_RENAMED = {"dims": "Input Dims", "types": "Input type", "sequence": "Sequence number", "graph": "graph id"}
_RENAMED |= {"forward_thread": "Fwd thread id", "registers": "registers per thread", "shared": "shared memory"}


class _Arguments(msgspec.Struct, rename=_RENAMED):
    name: Any = ""
    correlation: int = 0
    device: int = 0
    stream: int = 0
    graph: int = 0
    bytes: int = 0
    registers: int = 0
    shared: int = 0
    grid: tuple[int, int, int] = (0, 0, 0)
    block: tuple[int, int, int] = (0, 0, 0)
    sequence: int = -1
    forward_thread: int = 0
    dims: msgspec.Raw = msgspec.Raw(b"[]")
    types: msgspec.Raw = msgspec.Raw(b"[]")


class _Event(msgspec.Struct):
    ph: str = ""
    cat: str = ""
    name: str = ""
    tid: int | str = 0
    ts: float = 0.0
    dur: float = 0.0
    args: _Arguments = msgspec.field(default_factory=_Arguments)

    @property
    def span(self) -> tuple[int, int, int]:
        start_ns = round(self.ts * 1e3)
        thread = abs(self.tid) % 2**32 if isinstance(self.tid, int) else 0
        return thread, start_ns, start_ns + max(round(self.dur * 1e3), 0)


def read(events: msgspec.Raw, devices: Sequence[dict[str, Any]], rank: Any) -> Recorded:
    by_category: dict[str, list[_Event]] = defaultdict(list)
    threads: dict[int, str] = {}
    for event in msgspec.json.decode(events, type=list[_Event]):
        if event.ph == "X":
            by_category[event.cat].append(event)
        elif event.name == "thread_name" and AUTOGRAD_THREAD not in threads.get(event.span[0], ""):
            threads[event.span[0]] = str(event.args.name)
    known = [event.span for category in (*_KINDS, "cpu_op", "user_annotation") for event in by_category[category]]
    if not known:
        raise ValueError("it has none of the events that kgauge or torch.profiler writes")
    found, on_gpu = _activity(by_category), any(by_category[name] for name in _KINDS)
    ran_on = str((devices and devices[0].get("name")) or "a GPU") if on_gpu else "sim (a CPU; not a GPU time)"
    recorded = Recorded(min(span[1] for span in known), max(span[2] for span in known), ran_on, thread_names=threads)
    recorded.ranges = Spans.of(Span(event.name, *event.span) for event in by_category["user_annotation"])
    recorded.rank = rank if isinstance(rank, int) else None
    recorded.operators = _operators(by_category["cpu_op"], by_category["python_function"], found)
    if on_gpu:
        recorded.activity["cuda"] = found
    else:
        recorded.activity["sim"] = _cpu_kernels(recorded.operators)
    recorded.notes.append(
        "This trace is torch.profiler's, whose lines are those where functions begin."
        if by_category["python_function"]
        else "This trace is torch.profiler's. For lines and modules, give it with_stack=True."
    )
    return recorded


def _activity(by_category: dict[str, list[_Event]]) -> Activity:
    rows, labels, pageable, called = [], dict[str, int](), set(), set()
    for category, kind in _KINDS.items():
        for event in by_category[category]:
            (thread, start_ns, end_ns), args, name = event.span, event.args, event.name
            if kind == CALL and (args.correlation in called or not _CALLS.search(name)):
                continue
            if kind == CALL:
                called.add(args.correlation)
            elif kind != KERNEL:
                pageable |= {args.correlation} if "Pageable" in name else set()
                name = name.partition(" (")[0]
            place = args.device, args.stream, args.correlation, args.graph, thread * (kind == CALL)
            shape = args.registers, args.shared, args.grid, args.block
            rows.append((start_ns, end_ns, labels.setdefault(name, len(labels)), args.bytes, kind, *place, *shape))
    table = np.array(rows, ROW)
    return Activity(table[np.argsort(table["start_ns"], kind="stable")], tuple(labels), pageable=frozenset(pageable))


def _signature(dims: bytes, types: bytes) -> str:
    tensors: list[dict[str, Any]] = []
    for shape, kind in zip(json.loads(dims), json.loads(types), strict=False):
        if kind == "TensorList":
            tensors += [{"dtype": "tensor", "shape": one} for one in shape]
        elif kind and not kind.startswith(("Scalar", "Generic")):
            tensors.append({"dtype": _DTYPES.get(kind, kind.removeprefix("c10::")), "shape": shape})
    return json.dumps(tensors)


def _operators(events: list[_Event], frames: list[_Event], found: Activity) -> Operators:
    events.sort(key=lambda event: event.ts)
    rows, texts, signatures = np.zeros(len(events), OPERATOR), {"": 0}, dict[tuple[bytes, bytes], int]()
    rows["thread"], rows["start_ns"], rows["end_ns"] = np.array([e.span for e in events], np.int64).reshape(-1, 3).T
    rows["name"] = [texts.setdefault(event.name, len(texts)) for event in events]
    keys = [(bytes(event.args.dims), bytes(event.args.types)) for event in events]
    for key in dict.fromkeys(keys):
        signatures[key] = texts.setdefault(_signature(*key), len(texts))
    rows["inputs"] = [signatures[key] for key in keys]

    spans = np.array([(0, *event.span) for event in frames], SPAN)
    nesting = Nesting.of(spans)
    sites, site_of = _sites(frames, spans, nesting)

    def positions(threads: NDArray[Any], times: NDArray[Any]) -> NDArray[Any]:
        made = np.empty(len(times), POSITION)
        made["thread"], made["at_ns"], made["site"] = threads, times, pick(site_of, nesting.innermost(threads, times))
        return made[made["site"] > 0]

    rows["site"] = pick(site_of, nesting.innermost(rows["thread"], rows["start_ns"]))
    sequence = np.array([event.args.sequence for event in events], np.int64)
    is_step = np.array([event.name.startswith(BACKWARD_STEP) for event in events], bool)
    # A node and the step around it both have the number of the forward operator. The step stands for the node here.
    is_node = np.array([event.args.forward_thread > 0 for event in events], bool) & ~is_step
    link_backward(rows, list(texts), sites, np.where(is_node, -1, sequence), is_step)
    calls, stalls = found.rows[found["kind"] == CALL], [np.empty(0, POSITION)]
    for thread, members in groups(spans["thread"]):
        first, last = spans["start_ns"][members].min(), spans["end_ns"][members].max()
        times = np.arange(first, last, max(_STALL_STEP_NS, (last - first) // min(_MAX_STALLS, 64 * len(members))))
        stalls.append(positions(np.full(len(times), thread), times))
    lines = positions(calls["thread"], calls["start_ns"])
    return dataclasses.replace(Operators(rows, tuple(texts), sites=sites), calls=lines, stalls=np.concatenate(stalls))


def _sites(frames: list[_Event], spans: NDArray[Any], nesting: Nesting) -> tuple[tuple[Site, ...], NDArray[np.int32]]:
    sites, numbers, steps = [Site()], {Site(): 0}, dict[tuple[int, str], int]()
    site_of, parents = [0] * (len(frames) + 1), nesting.parent.tolist()
    for index in np.lexsort((-spans["end_ns"], spans["start_ns"])).tolist():
        step = outer, name = site_of[parents[index]], frames[index].name
        if step not in steps:
            site = sites[outer]
            if name.startswith(_MODULE):
                site = site._replace(module=f"{site.module}.{name.removeprefix(_MODULE)}".removeprefix("."))
            elif frame := _FRAME.fullmatch(name):
                site = with_frame(site, Place(frame[1], int(frame[2]), frame[3]))
            steps[step] = numbers.setdefault(site, len(sites))
            sites += [site] * (steps[step] == len(sites))
        site_of[index] = steps[step]
    return tuple(sites), np.array(site_of[:-1], np.int32)


def _cpu_kernels(operators: Operators) -> Activity:
    """Only torch can say which operators compute."""
    if importlib.util.find_spec("torch"):
        importlib.import_module("torch")
    rows = operators.rows
    names, which = np.unique(rows["name"], return_inverse=True)
    roles = np.array([role_of(operators.texts[name], None, "cpu") for name in names.tolist()], np.uint8)
    rows["role"] = outermost(rows, roles[which])
    return with_operators_as_kernels(Activity(), operators)
