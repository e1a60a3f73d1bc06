"""Every family of kernels compiles for every architecture. None of this needs a GPU, or runs a kernel."""

import functools
import re

import pytest
import torch

import kgauge as kg
from kgauge.fusion.codegen.emit import emit_program
from kgauge.runtime.compile import nvrtc
from kgauge.runtime.compile.cubin import compile_cubin, compile_ptx

# Each architecture, and the first NVRTC that knows it.
SINCE = dict.fromkeys((75, 80, 86, 87, 89, 90), (12, 0))
SINCE |= {100: (12, 8), 103: (12, 9), 110: (13, 0), 120: (12, 8), 121: (12, 9)}

empty = functools.partial(torch.empty, dtype=torch.bfloat16)


def scaled(a, b):
    return a * b + 1


def centred(x):
    return x - x.sum(-1, keepdim=True)


# Each family's function, its arguments, its schedule, and an instruction that it is built around.
FAMILIES = {
    "vector": (scaled, (empty(24, 512), empty(24, 512)), "vector", "ld.global.v4"),
    "strided": (scaled, (empty(40, 90)[::2, ::3], empty(20, 1)), "strided", "ld.global"),
    "transpose": (scaled, (empty(136, 200), empty(200, 136).T), "transpose", "st.shared.v4"),
    "bulk": (scaled, (empty(24, 512), empty(24, 512)), "bulk", "cp.async.bulk.shared"),
    "tma": (scaled, (empty(24, 512), empty(24, 512)), "tma", "cp.async.bulk.tensor.2d"),
    "foreach": (scaled, (empty(4096), empty(4096)), "vector", "ld.global.v4"),
    "rows": (centred, (empty(8, 512),), "rows", "shfl.sync"),
    "rows without totals": (
        lambda x, i: x.scatter(1, i, 1),
        (empty(64, 4096), torch.empty(64, 1).long()),
        "rows",
        "st.global.v4",
    ),
    "cluster": (centred, (empty(300, 32_768),), "rows", "st.async"),
    "over rows": (lambda x: (centred(x), x.sum(0)), (empty(4096, 256),), "rows", "shfl.sync"),
    "columns": (lambda x: x.sum(0), (empty(64, 512),), "columns", "st.shared"),
}
COPIES = ("bulk", "tma")


def program_of(family, architecture, **options):
    if nvrtc._version() < SINCE[architecture]:
        pytest.skip(f"This NVRTC does not know sm_{architecture}.")
    function, args, schedule, _ = FAMILIES[family]
    fused = kg.fuse(function, schedule="auto" if schedule in ("rows", "columns") else schedule, **options)
    plan = fused.plan(*args, target=f"sm_{architecture}")
    assert plan.schedule == schedule and plan._shape.constants.get("OVER_ROWS", False) == (family == "over rows")
    return emit_program(plan._parts, fused._options.code, plan.pdl, 16) if family == "foreach" else plan._program


def test_a_small_reduction_prefetches_and_touches_no_memory_before_it_waits():
    before = compile_ptx(program_of("rows", 90), "compute_90").partition("griddepcontrol.wait")[0]
    assert "prefetch.global.L2" in before and "ld.global" not in before and "st.global" not in before
    assert "prefetch" not in compile_ptx(program_of("rows", 90, pdl=False), "compute_90")


@pytest.mark.parametrize("architecture", SINCE)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_compiles_for_every_architecture(family, architecture):
    if family in COPIES and architecture < 90:
        with pytest.raises(kg.ScheduleError, match=f"needs sm_90 or newer, and the .* is sm_{architecture}"):
            program_of(family, architecture)
        return
    ptx = compile_ptx(program_of(family, architecture), f"compute_{architecture}")
    assert f".target sm_{architecture}" in ptx
    assert (FAMILIES[family][3] in ptx) == (family != "cluster" or architecture >= 90)
    assert ".local" not in ptx
    assert ("griddepcontrol.wait" in ptx) == ("griddepcontrol.launch_dependents" in ptx) == (architecture >= 90)
    assert "ld.global.nc" not in ptx  # such a load could be moved above the wait


@pytest.mark.parametrize(
    ("family", "architecture"),
    [(family, 120) for family in FAMILIES] + [(family, 75) for family in FAMILIES if family not in COPIES],
)
def test_machine_code_for_the_oldest_and_newest_cards_never_calls_the_driver(family, architecture):
    """Only the assembler refuses an instruction that a chip lacks, or replaces it with a call."""
    cubin = compile_cubin(program_of(family, architecture), f"sm_{architecture}").code
    assert cubin.startswith(b"\x7fELF") and not re.findall(rb"__cuda_syscall\w+", cubin)


def test_long_rows_of_an_odd_length_stay_in_registers_beside_other_inputs():
    def gradient(logits, top, labels, upstream):
        picked = torch.zeros(logits.shape).scatter(1, labels, -1.0) * upstream
        return (picked - (logits.float() - top).exp() * (picked * logits).sum(1, keepdim=True)).bfloat16()

    each = torch.empty(1024, 1)
    plan = kg.fuse(gradient).plan(empty(1024, 50_257), each, each.long(), each.clone(), target="H100")
    assert plan.cluster == 8 and ".local" not in plan.ptx


@pytest.mark.parametrize("family", ["vector", "tma", "foreach", "rows"])
def test_without_dependent_launch_a_kernel_does_not_let_the_next_one_start_early(family):
    assert "griddepcontrol" not in compile_ptx(program_of(family, 90, pdl=False), "compute_90")


def test_the_environment_turns_dependent_launch_off_unless_fuse_is_told(monkeypatch):
    monkeypatch.setenv("KGAUGE_PDL", "0")
    assert "griddepcontrol" not in compile_ptx(program_of("vector", 90), "compute_90")
    assert "griddepcontrol.launch_dependents" in compile_ptx(program_of("vector", 90, pdl=True), "compute_90")
