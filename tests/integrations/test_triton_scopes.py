import importlib
import sys

import pytest

import kgauge as kg

triton = pytest.importorskip("triton")


def test_a_triton_that_is_too_old_is_named(monkeypatch):
    monkeypatch.delattr(triton, "constexpr_function", raising=False)
    monkeypatch.delitem(sys.modules, "kgauge.integrations.triton_scopes", raising=False)
    with pytest.raises(kg.SetupError, match=rf"Triton 3\.5 or newer, and this is {triton.__version__}"):
        importlib.import_module("kgauge.integrations.triton_scopes")
