"""`compare` judges an entry by its outcome, wherever it leaves it."""

import numpy as np
import pytest

import kgauge as kg

VALUES = np.arange(1, 65, dtype=np.float32)


def differences(entries, *args):
    compared = kg.compare(entries, args, check=kg.close(), max_time_s=0)
    assert all((entry.verdict == "wrong") == bool(entry.difference) for entry in compared.values())
    return {name: entry.difference for name, entry in compared.items() if entry.difference}


def in_place(x):
    x *= -1


def in_place_and_returned(x):
    x *= -1
    return x


def half_in_place(x):
    x[:32] *= -1


NEGATIONS = {"out of place": lambda x: -x, "in place": in_place, "in place and returned": in_place_and_returned}


@pytest.mark.parametrize("baseline", NEGATIONS)
def test_in_place_and_out_of_place_agree_whichever_is_the_baseline(backend, baseline):
    entries = {baseline: NEGATIONS[baseline], **NEGATIONS, "half": half_in_place, "copy": lambda x: x * 1}
    assert differences(entries, backend.put(VALUES)) == {
        "half": "32 of 64 values differ",
        "copy": "64 of 64 values differ",
    }


@pytest.mark.parametrize("returns", [False, True], ids=["returns nothing", "returns its output"])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_writing_half_of_an_output_that_held_the_answer_is_wrong(backend, dtype, returns):
    def doubling(count):
        def double(x, out):
            out[:count] = 2 * x[:count]
            return out if returns else None

        return double

    entries = {"baseline": doubling(64), "half": doubling(32), "whole": doubling(64)}
    x, out = (backend.put((factor * VALUES).astype(dtype)) for factor in (1, 2))
    assert differences(entries, x, out) == {"half": "32 of 64 values differ"}
