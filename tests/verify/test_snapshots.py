import numpy as np
import pytest
import torch

import kgauge as kg
from kgauge.runtime.arrays.libraries import view_of
from kgauge.verify import elements, snapshots
from kgauge.verify.workspace import Roles, Workspace

VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "columns": lambda x: x[:, 3:10],
    "every other": lambda x: x[::2, 1::3],
    "one element": lambda x: x[2:3, 5:6],
    "empty": lambda x: x[:0],
}
views = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)


def grid(dtype=np.float32):
    return np.arange(12 * 20).reshape(12, 20).astype(dtype)


@views
@pytest.mark.parametrize("on_device", [True, False])
def test_restoring_touches_only_the_elements_of_the_view(backend, view, on_device, monkeypatch):
    monkeypatch.setattr(snapshots, "_STAGING_BYTES", 64)
    base, expected = backend.put(grid(np.int16)), grid(np.int16) + 7
    workspace = Workspace({"nested": [view(base)]}, Roles(), on_device=on_device)
    assert workspace.changed_inputs() == []
    base += 7
    assert len(workspace.changed_inputs()) == bool(view(expected).size)
    workspace.restore_all()
    view(expected)[...] -= 7
    np.testing.assert_array_equal(backend.get(base), expected)


@views
def test_fill_and_clone_follow_the_view(backend, view):
    base, expected = backend.put(grid()), grid()
    copy = snapshots.clone(view(base))
    snapshots.fill(view(base), 0xFF)
    np.testing.assert_array_equal(backend.get(copy), view(expected))
    view(expected)[...] = np.nan
    np.testing.assert_array_equal(backend.get(base), expected)


@views
def test_the_kernels_agree_with_numpy(view):
    base, target = grid(), np.zeros_like(view(grid()))
    elements.copy_words(-1, elements.word_walk(view_of(target), view_of(view(base))), 0)
    np.testing.assert_array_equal(target, view(base))
    before = elements.fingerprint_elements(view_of(view(base)), 0)
    elements.fill_elements(view_of(view(base)), 0xFF, 0)
    assert np.isnan(base).sum() == target.size == np.isnan(view(base)).sum()
    assert (elements.fingerprint_elements(view_of(view(base)), 0) != before) == bool(target.size)


FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8, torch.int64, torch.uint8], ids=str)
def test_the_comparing_kernel_counts_as_torch_does(device, dtype):
    want = torch.rand(33, 17, generator=torch.Generator().manual_seed(0)) * 50
    got = (want + torch.linspace(0, 9, 17)).T.contiguous().T.to(dtype)
    arrays = view_of(got.to(device)), view_of(want.to(device))
    for atol, plain in ((2.0, 2.0), (None, 0.1 * float(want.double().mean()))):
        expected = int((~torch.isclose(got.double(), want.double(), 0.1, plain)).sum())
        assert 0 < expected == elements.count_differing(*arrays, 0.1, atol, 0)


@pytest.mark.parametrize(
    ("got", "want", "same"),
    [
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], True),
        ([np.nan, 1.0], [1.0, 1.0], False),
        ([1.0, 1.0], [np.inf, 1.0], False),
        ([-np.inf], [np.inf], False),
        ([1e308, 1e308, 0.0], [1e308, 1e308, 1e308], False),
        ([2**60 + 1], [2**60], False),
        ([True, False], [True, False], True),
        ([[1.0, 2.0]], [1.0, 2.0], False),
        (np.float32([1000.01, 0.001]), np.float32([1000, 0]), True),
        (np.float32([1001, 0]), np.float32([1000, 0]), False),
        (np.complex64([1 + 1j]), np.complex64([1 + 1.00001j]), True),
    ],
)
def test_close(backend, got, want, same):
    assert kg.close()(backend.put(got), backend.put(want)) is same


def test_close_looks_inside_containers_and_says_where():
    x = np.ones(4)
    assert kg.close()({"a": (x, None, "text")}, {"a": [x, None, "text"]})
    assert kg.close().difference({"a": (x, x * 2)}, {"a": (x, x)}) == "['a']: [1]: 4 of 4 values differ"
    assert not kg.close()(None, x)
    with pytest.raises(kg.InputError, match="not negative"):
        kg.close(rtol=-1)


@views
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_shrinking_keeps_signs_order_and_special_values(backend, view, dtype):
    values = grid(dtype) - 100
    values[4, 4:7] = np.inf, np.nan, np.finfo(dtype).smallest_subnormal
    base, inside = backend.put(values.copy()), np.zeros(values.shape, bool)
    snapshots.shrink(view(base))
    view(inside)[...] = True
    after, ordinary = backend.get(base), inside & np.isfinite(values) & (abs(values) >= 1)
    np.testing.assert_array_equal(after[~ordinary], values[~ordinary])
    assert (abs(after[ordinary] / values[ordinary] - 0.75) < 0.13).all()
    assert (np.diff(after[ordinary]) > 0).all()


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_scrambling_reverses_floats_and_repeats_one_integer(backend, dtype):
    base, expected = backend.put(grid(dtype)), grid(dtype)
    snapshots.scramble(base[2:, 3:9])
    expected[2:, 3:9] = expected[2, 3] if dtype == np.int16 else np.flip(expected[2:, 3:9]).copy()
    np.testing.assert_array_equal(backend.get(base), expected)
