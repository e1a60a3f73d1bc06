"""Compiles the cases of a benchmark side by side, and then times one at a time."""

import multiprocessing
import traceback

import torch
from pointwise_suite import as_tuple, back_to_back_us

_PATIENCE_S = 600


def inductor(function):
    """Inductor with and without dependent launch."""
    torch._dynamo.config.recompile_limit = 64  # past it, a further shape would silently run in eager
    return {
        name: torch.compile(function, dynamic=False, options={"triton.enable_pdl": pdl, "compile_threads": 1})
        for name, pdl in (("Inductor", False), ("Inductor, PDL", True))
    }


def with_backward(function, varying):
    """The first `varying` arguments get gradients. The results' own gradients come last, as one tuple."""

    def step(*args):
        leaves = [x.detach().requires_grad_() for x in args[:varying]]
        return torch.autograd.grad(as_tuple(function(*leaves, *args[varying:-1])), leaves, args[-1])

    return step


def _work(prepare, measure, cases, ready, turn, found):
    prepared = {}
    for case in cases:
        try:
            prepared[case] = prepare(case)
        except Exception:
            traceback.print_exc()
    torch.cuda.empty_cache()
    ready.wait(_PATIENCE_S)
    with turn:
        for case, (entries, make_sets) in prepared.items():
            found[case] = measure(entries, make_sets())
            torch.cuda.empty_cache()  # each graph leaves its own pool behind


def timed(prepare, cases, workers=8, measure=back_to_back_us):
    """µs for each entry of each case. `prepare(case)` compiles, and gives the entries and what makes their arguments.

    A case that fails prints why, and is left out.
    """
    context, workers = multiprocessing.get_context("spawn"), min(workers, len(cases))
    with context.Manager() as manager:
        shared = manager.Barrier(workers), manager.Lock(), manager.dict()
        shares = [cases[k::workers] for k in range(workers)]
        processes = [context.Process(target=_work, args=(prepare, measure, share, *shared)) for share in shares]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        return {case: shared[2][case] for case in cases if case in shared[2]}
