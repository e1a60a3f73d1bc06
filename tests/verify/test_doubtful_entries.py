"""Entries that would pass a check of one call's result, and do not do the baseline's job."""

import itertools

import numpy as np
import pytest
import torch

import kgauge as kg
from kgauge.measure.side_by_side import DOUBTS


def judged(baseline, entry, *args, check=None, **options):
    found = kg.compare({"baseline": baseline, "entry": entry}, args, check=check or kg.close(), max_time_s=0, **options)
    assert found["baseline"].verdict == "same" and not doubts(found["baseline"])
    return ["wrong"] if found["entry"].verdict == "wrong" else doubts(found["entry"])


def doubts(entry):
    return [code for code, _ in entry.measurement.warnings if code in DOUBTS]


def into_out(x, out):
    out[:] = x * 2
    return out


def apart(x, out):
    return x * 2


def garbage_in_out(x, out):
    out[:] = -1
    return x * 2


def half(x, out):
    out[:32] = x[:32] * 2
    return out


def destroys_its_input(x, out):
    into_out(x, out)
    x[:] = 0
    return out


def in_place(x, out):
    x *= 2


@pytest.mark.parametrize(
    ("baseline", "entry", "expected"),
    [
        (into_out, into_out, []),
        (apart, apart, []),
        (in_place, in_place, []),
        (into_out, half, ["wrong"]),
        (apart, half, ["wrong"]),
        (apart, lambda x, out: out, ["wrong"]),
        (into_out, garbage_in_out, ["writes_differ"]),
        (into_out, destroys_its_input, ["writes_differ"]),
        (apart, lambda x, out: (x * 2, x.__imul__(0))[0], ["writes_differ"]),
        (into_out, apart, ["writes_differ"]),
        (apart, in_place, ["writes_differ"]),
        (in_place, apart, ["writes_differ"]),
        (lambda x, out: x + 0, lambda x, out: x, []),
    ],
)
def test_writes_with_an_output_that_holds_the_answer_already(backend, baseline, entry, expected):
    values = np.arange(1, 65, dtype=np.float32)
    x, out = backend.put(values.copy()), backend.put(values * 2)
    assert judged(baseline, entry, x, out) == expected
    np.testing.assert_array_equal([backend.get(x), backend.get(out)], [values, values * 2])


def test_an_entry_may_add_to_an_output_that_the_baseline_does_not_use():
    out = np.zeros(8)
    adds = lambda x, out: np.add(out, 2 * x, out=out)  # noqa: E731
    assert judged(apart, adds, np.arange(8.0), out, setup=lambda: out.fill(0)) == ["writes_differ"]


def test_working_memory_that_the_baseline_fills_at_random_is_no_doubt():
    draw = np.random.default_rng(0).random
    entry = lambda x, work: (draw(out=work), x * 2)[1]  # noqa: E731
    assert judged(entry, entry, np.arange(8.0), np.zeros(8)) == []


@pytest.mark.parametrize("tiring", ["entry", "baseline"])
def test_a_result_is_checked_again_after_timing(scripted, tiring):
    calls = itertools.count()
    entries = dict.fromkeys(("baseline", "entry"), lambda x: (scripted.run(5), x * 2)[1])
    entries[tiring] = lambda x: (scripted.run(5), x * 2 if next(calls) < 20 else x + 0)[1]
    found = kg.compare(entries, (np.arange(8.0),), check=kg.close())
    assert [name for name, entry in found.items() if entry.verdict == "wrong"] == [tiring]
    assert "right at first" in repr(found)


def remembering(function, after=0):
    kept, calls = [], itertools.count()

    def entry(*args):
        if next(calls) <= after:
            kept[:] = [function(*args)]
        return kept[0] + 0

    return entry


@pytest.mark.parametrize("after", [0, 8])
@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x: x * x, np.float32),
        (lambda x: x / x.sum(), np.float16),
        (lambda x: x.argmax(), np.float32),
        (lambda x: x * x, np.int32),
    ],
    ids=["square", "free of scale", "by order alone", "integers"],
)
def test_a_remembered_answer_ignores_its_inputs(backend, function, dtype, after):
    x = backend.put(np.arange(1, 33).astype(dtype))
    assert judged(function, remembering(function, after), x) == ["ignores_inputs"]
    assert judged(function, function, x) == []


def test_an_entry_that_follows_only_some_inputs_is_flagged_and_shown():
    x, w = np.random.default_rng(0).random((2, 8, 8))
    packed = w.copy()
    found = kg.compare({"a": np.matmul, "b": lambda x, w: x @ packed}, (x, w), check=kg.close(), max_time_s=0)
    assert doubts(found["b"]) == ["ignores_inputs"]
    assert "ignores_inputs" in next(line for line in repr(found).splitlines() if line.startswith("b  "))


def test_changed_inputs_raise_no_false_doubt():
    x = np.arange(1.0, 9)
    expected = x * 2
    assert judged(apart, apart, x, x.copy(), check=lambda got, _: np.allclose(got, expected)) == []
    assert judged(np.argmax, lambda x: len(x) - 1 - np.argmax(x[::-1]), x) == []  # they break ties otherwise

    def picky(x):
        assert x.max() == 8
        return x * 2

    assert judged(picky, picky, x) == []


def test_work_that_draws_from_a_known_generator_can_be_checked(device):
    x = torch.ones(256, device=device)
    drop = torch.nn.functional.dropout
    assert judged(drop, lambda x: drop(x) + 0, x) == []
    assert judged(drop, lambda x: drop(x, 0.4), x) == ["wrong"]


def test_check_false_checks_nothing():
    assert kg.compare({"a": int, "b": list}, check=False, max_time_s=0)["b"].difference is None
    with pytest.raises(kg.InputError, match="check must be"):
        kg.Case(int, check="close")


FILE = """
    def bench_double():
        def destroys(x):
            out = x * 2
            x[:] = 0
            return out

        return kg.Case({"plain": lambda x: x * 2, "destroys": destroys}, (np.ones(8),), check=CHECK)
"""


@pytest.mark.parametrize(
    ("check", "flags", "status"), [("kg.close()", [], 0), ("kg.close()", ["--strict"], 1), ("False", ["--strict"], 0)]
)
def test_strict_fails_on_a_doubt(cli, write, check, flags, status):
    done = cli("bench", write(FILE.replace("CHECK", check)), "--max-time", 0, *flags)
    assert done.status == status
    assert ("double / destroys: writes_differ" in done.out) == (check != "False")
