"""Times that owe nothing to kgauge's sampler or timers, to judge those and the tuner's picks by."""

import statistics
import time

import torch

_RUN_S, _MOST_CALLS, _HEAD_START_CYCLES = 2e-3, 500, 500_000


def _graph_of(calls):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for call in set(calls):  # a library sets a stream up at its first call there
            call()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    torch.cuda.synchronize()
    return graph


def _seconds(run):
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def host_clock_us(functions, rounds=15):
    """Each function's time per call by the host's clock alone, with a warm cache. They take turns.

    It is what a graph of twice the calls takes longer, so it includes the gap between two kernels of a graph.
    """
    pairs = {}
    for name, function in functions.items():
        (probe := _graph_of([function] * 4)).replay()
        torch.cuda.synchronize()
        count = min(max(round(4 * _RUN_S / _seconds(probe.replay)), 1), _MOST_CALLS)
        pairs[name] = count, _graph_of([function] * count), _graph_of([function] * 2 * count)
    times = {name: [] for name in functions}
    for _ in range(rounds + 1):
        for name, (count, short, long) in pairs.items():
            times[name].append((_seconds(long.replay) - _seconds(short.replay)) / count * 1e6)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def cold_events_us(function, repeats):
    """The median between torch's events, with L2 cleared.

    That is `do_bench`'s way, but it reads the host's time when launching is slow. Here all is queued first.
    """
    filler = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    function()
    torch.cuda._sleep(repeats * _HEAD_START_CYCLES)
    for start, end in pairs:
        filler.zero_()
        start.record()
        function()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(1e3 * start.elapsed_time(end) for start, end in pairs)


def profiled_us(function, repeats=10):
    """The mean of a call's kernels and copies in torch.profiler, without the time between them."""
    function()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            function()
        torch.cuda.synchronize()
    on_gpu = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    return sum(event.time_range.elapsed_us() for event in on_gpu) / repeats
