"""The targets of `ops=True` and of sampled counters, beside torch.profiler. It needs a GPU, transformers and timm.

`python benchmarks/attribution.py [--save FOLDER] [PART ...]`
"""

import argparse
import contextlib
import functools
import gc
import inspect
import itertools
import runpy
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from targets import target

import kgauge as kg

FOLDER = None


@functools.cache
def example():
    return runpy.run_path(str(Path(__file__).parents[1] / "examples/train_qwen.py"))


@functools.cache
def generate():
    model, tokens = example()["make_model"]()
    options = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
    return functools.partial(model.eval().generate, tokens[:1, :32], **options)


@functools.cache
def training():
    return example()["make_step"]()


@functools.cache
def convolution():
    import timm

    model, images = timm.create_model("resnet50").cuda(), torch.randn(32, 3, 224, 224, device="cuda")
    labels, optimizer = torch.randint(1000, (32,), device="cuda"), torch.optim.SGD(model.parameters(), 0.01, 0.9)

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def run_s(step, steps):
    start = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def save(t, name):
    if FOLDER:
        t.save(FOLDER / f"{name}.pftrace")


def summarised(step, steps):
    """The trace, and the seconds from the program's end to a printed summary."""
    gc.collect()
    with kg.trace(ops=True) as t:
        run_s(step, steps)
        ended = time.perf_counter()
    str(t.summary())
    return t, time.perf_counter() - ended


def beside_torch_profiler(name, step, steps=2):
    run_s(step, 2)
    tools = {
        "untraced": contextlib.nullcontext,
        "kgauge": lambda: kg.trace(ops=True),
        "torch.profiler": lambda: torch.profiler.profile(record_shapes=True, with_stack=True),
    }
    times_s = {tool: [] for tool in tools}
    for _ in range(7):  # a host's speed can halve from one second to the next
        for tool, start in tools.items():
            gc.collect()  # of the last tool's events
            with start():
                times_s[tool].append(run_s(step, steps) / steps)
    ms = {tool: statistics.median(times) * 1e3 for tool, times in times_s.items()}
    figure = ", ".join(f"{tool} {ms[tool]:.1f} ms" for tool in ms)
    target(f"{name}: slows less than under torch.profiler", figure, ms["kgauge"] < ms["torch.profiler"])

    t, ours_s = summarised(step, steps)
    with tools["torch.profiler"]() as profile:
        run_s(step, steps)
        ended = time.perf_counter()
    averages = profile.key_averages()
    averages.table(sort_by="self_device_time_total")
    theirs_s = time.perf_counter() - ended
    figure = f"{ours_s:.3f} s against {theirs_s:.2f} s, {theirs_s / ours_s:.1f}×"
    target(f"{name}: the summary comes 5× sooner", figure, 5 * ours_s <= theirs_s)

    found = t.activity()
    lengths = (found["end_ns"] - found["start_ns"]) * (found["kind"] != "call")
    share = lengths[(found["op"] != "") & (found["line"] > 0)].sum() / lengths.sum()
    target(f"{name}: 98% of GPU time has an operator and a line", f"{share:.2%}", share >= 0.98)
    theirs = {event.key: event.self_device_time_total for event in averages if event.device_type.name == "CPU"}
    errors = {op: row.total_us / max(theirs.get(op, 0), 1e-3) - 1 for op, row in list(t.by("op").items())[:10]}
    worst = max(errors, key=lambda op: abs(errors[op]))
    figure = f"at worst {errors[worst]:+.1%}, for {worst}"
    target(f"{name}: the top ten operators are within 3% of torch.profiler's", figure, abs(errors[worst]) <= 0.03)
    save(t, name)
    if FOLDER:
        profile.export_chrome_trace(str(FOLDER / f"{name}.torch.json.gz"))


def scaling():
    (_, short_s), (t, long_s) = summarised(generate(), 2), summarised(generate(), 20)
    figure = f"{short_s:.2f} s, and {long_s:.2f} s for {len(t.activity()['name']):,} records: {long_s / short_s:.1f}×"
    target("ten times the trace costs about ten times as much", figure, long_s <= 12 * short_s)


class SlowData(torch.utils.data.Dataset):
    def __len__(self):
        return 8 * 6

    def __getitem__(self, index):
        time.sleep(0.012)
        return torch.randint(32_000, (1024,))


def planted():
    from kgauge.explain.report.findings import findings

    step, extra = training(), torch.ones(32 << 20, dtype=torch.uint8)

    def item():
        for _ in range(6):
            step().item()  # planted

    def pageable():
        for _ in range(6):
            extra.cuda()  # planted
            step()

    def loader():
        for batch in torch.utils.data.DataLoader(SlowData(), 8, pin_memory=True):  # planted
            step(batch.cuda(non_blocking=True))

    run_s(step, 2)
    for program, cause in ((item, "wait"), (pageable, "pageable copy"), (loader, "data loading")):
        with kg.trace(ops=True) as t:
            program()
        save(t, program.__name__)
        lines, first_line = inspect.getsourcelines(program)
        line = first_line + next(at for at, text in enumerate(lines) if "# planted" in text)
        first = findings(t)[0]
        figure = f"{first.code} at line {first.line}, {first.cost_us / 1e3:.1f} ms"
        target(
            f"a planted {cause} at line {line} is the first finding", figure, (first.code, first.line) == (cause, line)
        )


def sampling():
    x, h, graph = (
        torch.randn(1 << 27, device="cuda"),
        torch.randn(4096, 4096, device="cuda").bfloat16(),
        torch.cuda.CUDAGraph(),
    )
    y = torch.neg(x)
    h @ h
    with torch.cuda.graph(graph):
        for _ in range(3):
            torch.neg(x, out=y), h @ h
    copies = torch.cuda.CUDAGraph()
    with torch.cuda.graph(copies):
        torch.neg(x, out=y)

    def replay_us():
        events = [torch.cuda.Event(enable_timing=True) for _ in range(31)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) * 1e3

    replay_us()
    for interval_us in (50, 5):
        before_us = replay_us()
        with kg.trace(metrics="sampled", interval_us=interval_us) as t:
            sampled_us = replay_us()
        plain_us = (before_us + replay_us()) / 2
        figure = f"{plain_us:.1f} to {sampled_us:.1f} µs, {sampled_us / plain_us - 1:+.2%} {t.notes or ''}"
        target(f"sampling every {interval_us} µs slows a graph by at most 2%", figure, sampled_us <= 1.02 * plain_us)
    print(t.by("kernel"))
    save(t, "sampled")
    with kg.trace(metrics="sampled") as t:
        run_s(copies.replay, 20)
    ratios = [np.sum(t.samples()[f"dram__bytes_{way}.sum"]) / (20 * x.nbytes) for way in ("read", "write")]
    figure = "{:.3f}× the bytes read, {:.3f}× those written".format(*ratios)
    target("sampled DRAM bytes are within 5%", figure, all(abs(ratio - 1) <= 0.05 for ratio in ratios))


def fusions(steps=3):
    """It must come last, since it edits the model's classes."""
    step = training()
    run_s(step, 2)
    with kg.trace(ops=True) as before:
        run_s(step, steps)
    save(before, "before")
    print(found := before.fusions(6))

    def edit_for(fusion):
        marks = {"aten::silu": "swiglu", "aten::neg": "rope", "aten::rsqrt": "norm", "aten::_log_softmax": "loss"}
        return next((marks[op] for op in fusion.ops if op in marks), None)

    # One edit may cover several of them, such as the rotations of queries and of keys.
    edits = {edit_for(fusion) for fusion in found[:3]}
    said_ms = sum(f.saved_us for f in found if edit_for(f) in edits) / steps / 1e3
    before_ms = min(run_s(step, steps) for _ in range(3)) / steps * 1e3
    for name in edits:
        example()["EDITS"][name]()
    run_s(step, 2)
    after_ms = min(run_s(step, steps) for _ in range(3)) / steps * 1e3
    figure = f"{', '.join(sorted(edits))}: said {said_ms:.2f} ms; a step went from {before_ms:.2f} to {after_ms:.2f} ms"
    target(
        "the top three fusions save within 25% of what was said",
        figure,
        abs((before_ms - after_ms) / said_ms - 1) <= 0.25,
    )
    if FOLDER:
        with kg.trace(ops=True) as after:
            run_s(step, steps)
        save(after, "after")


def afterwards():
    """It must come before torch.profiler has run, which keeps CUPTI attached."""
    x = torch.zeros(1024, device="cuda")

    def launch_us():
        return min(run_s(x.neg_, 300) for _ in range(30)) / 300 * 1e6

    before_us = min(launch_us(), launch_us())
    with kg.trace(ops=True):
        x.neg_()
    after_us = min(launch_us(), launch_us())
    target("a launch is as fast after a trace", f"{before_us:.2f} and {after_us:.2f} µs", after_us <= 1.05 * before_us)


PARTS = {
    "afterwards": afterwards,
    "sampling": sampling,
    **{
        make.__name__: lambda make=make: beside_torch_profiler(make.__name__, make())
        for make in (generate, training, convolution)
    },
    "scaling": scaling,
    "planted": planted,
    "fusions": fusions,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--save", type=Path)
    options = parser.parse_args()
    FOLDER = options.save
    print(torch.cuda.get_device_name(), flush=True)
    for part in options.parts:
        PARTS[part]()
