"""The rules, on recordings from a real GPU."""

import csv
import dataclasses
import math
import pickle

import pytest
from recorded_kernels import PLANTED, STORED, analyse, kernel, recording

from kgauge.counters.analysis.profiles import Profile
from kgauge.counters.analysis.rules import RULES
from kgauge.counters.analysis.verdict import Evidence, judge
from kgauge.counters.source.recorder import disagreement
from kgauge.counters.source.recording import Counts, Instruction

from processes import ROOT

CLEAN = ("matmul", "copy", "swiglu")


def codes(found):
    return [finding.code for finding in found.findings]


def code_of(name):
    return name.partition("_")[2]


def without_counts(name, **changes):
    bare = tuple(dataclasses.replace(each, counts=Counts()) for each in recording(name).instructions)
    return analyse(dataclasses.replace(recording(name), instructions=bare, counted=False, **changes))


def test_every_rule_has_a_planted_kernel_and_a_row_in_the_manual():
    manual = (ROOT / "docs/profile.md").read_text()
    assert {f"cuda_{rule.code}" for rule in RULES} == {name for name in PLANTED if name.startswith("cuda")}
    assert len(RULES) == 12 and all(f"| `{rule.code}` |" in manual for rule in RULES)


@pytest.mark.parametrize("name", PLANTED)
def test_the_fault_comes_first_on_its_line_and_the_fix_lacks_it(name):
    first = kernel(f"{name} fault").findings[0]
    assert first.code == code_of(name) and first.text.endswith(f"<- {first.code}")
    assert first.code not in codes(kernel(f"{name} fix")) and not kernel(f"{name} fault").at_roof


def test_estimates_are_near_the_measured_gains():
    errors = sorted(abs(math.log2(kernel(f"{n} fault").findings[0].speedup / STORED[f"{n} gain"])) for n in PLANTED)
    assert len(errors) == 22 and errors[-2] <= 1 and errors[-1] < 1.2


@pytest.mark.parametrize("name", CLEAN)
def test_a_kernel_at_its_roof_is_told_so_and_gets_no_busywork(name):
    for found in (kernel(name), without_counts(name)):
        assert found.at_roof and not found.findings
        assert found.summary.startswith(
            "At its roof. The limit is " + ("the tensor cores" if name == "matmul" else "DRAM")
        )


@pytest.mark.parametrize("name", ["cuda_uncoalesced", "cuda_bank_conflicts", "triton_uncoalesced"])
def test_each_lines_transactions_are_ncus(name):
    tables = STORED["ncu"].split("Address")[1:]
    table = tables[["cuda_uncoalesced", "cuda_bank_conflicts", "triton_uncoalesced"].index(name)]
    rows = {int(row[0], 16): list(map(int, row[2:])) for row in list(csv.reader(table.splitlines()))[1:]}
    found = kernel(f"{name} fault").lines
    theirs = [list(map(sum, zip(*(rows[each.offset] for each in line.instructions), strict=True))) for line in found]
    assert [[line.sectors, line.ideal_sectors, line.wavefronts, line.ideal_wavefronts] for line in found] == theirs
    assert max(map(max, theirs)) > 1e7


@pytest.mark.parametrize("name", [*CLEAN, *(f"{name} fault" for name in PLANTED)])
def test_shares_add_up_and_a_true_repeat_is_believed(name):
    found, recorded = kernel(name), recording(name)
    assert sum(line.time_share for line in found.lines) == pytest.approx(1)
    assert sum(line.caused_share for line in found.lines) == pytest.approx(1)
    assert all(sum(line.stalls.values()) == pytest.approx(1) for line in found.lines if line.time_share)
    assert disagreement([(each.text, each.counts) for each in recorded.instructions], recorded.counters) is None


def test_a_wait_shows_where_it_is_sampled_and_where_it_is_caused():
    lines = {line.text.partition("  #")[0][:11]: line for line in kernel("triton_memory_latency fault").lines}
    use, load = lines["sums += v"], lines["v = tl.load"]
    assert use.time_share > 0.85 > 0.1 > load.time_share and load.caused_share > 0.85 > 0.1 > use.caused_share
    assert next(iter(use.stalls)) == "global memory"


def test_without_line_information_each_instruction_is_a_line():
    hottest = kernel("matmul").lines[0]
    assert (hottest.file, hottest.line, len(hottest.instructions)) == (None, None, 1)
    assert hottest.text.startswith(f"{hottest.instructions[0].offset:#06x} ") and hottest.stalls
    bare = tuple(
        dataclasses.replace(each, file=None, line=None) for each in recording("cuda_spills fault").instructions
    )
    first = analyse(dataclasses.replace(recording("cuda_spills fault"), instructions=bare)).findings[0]
    assert (first.code, first.file) == ("spills", None) and ("LDL" in first.text or "STL" in first.text)


@pytest.mark.parametrize("name", PLANTED)
def test_the_kernels_totals_stand_in_for_counts(name):
    assert codes(without_counts(f"{name} fault"))[0] == code_of(name)
    assert set(codes(without_counts(f"{name} fix"))) <= set(codes(kernel(f"{name} fix")))


@pytest.mark.parametrize("code", ["uncoalesced", "bank_conflicts", "divergence"])
def test_a_graph_of_one_kernel_has_its_fault_found(code):
    found = kernel(f"graph {code}")
    assert codes(found) == [code] and "may name a neighbouring line" in found.notes[-1]
    assert abs(math.log2(found.findings[0].speedup / STORED[f"cuda_{code} gain"])) < 1


def test_without_counters_nothing_is_called_a_roof_or_a_wait():
    for name in (*CLEAN, "cuda_uncoalesced fault"):
        found = without_counts(name, counters={})
        assert not found.findings and not found.at_roof and "no counters of its own" in found.notes[-1]
    for code in ("spills", "float64", "tail_wave", "small_grid"):
        assert codes(without_counts(f"cuda_{code} fault", counters={}))[0] == code


def test_without_machine_code_the_stalls_remain_and_no_roof_is_claimed():
    recorded = recording("cuda_uncoalesced fault")
    bare = tuple(Instruction(each.offset, stalls=each.stalls) for each in recorded.instructions)
    found = analyse(dataclasses.replace(recorded, instructions=bare, counted=False, texts={}))
    assert found.stalls == kernel("cuda_uncoalesced fault").stalls and not found.at_roof


@pytest.mark.parametrize(
    "name, bound, part",
    [
        ("cuda_uncoalesced fault", "wasted work", "uncoalesced at kernel.cu:16"),
        ("cuda_bank_conflicts fault", "wasted work", "of that is wasted"),
        ("cuda_spills fault", "wasted work", "nearly all of that is wasted"),
        ("cuda_divergence fault", "wasted work", "49% of that is wasted"),
        ("cuda_tail_wave fault", "idle SMs", "tail_wave"),
        ("cuda_barrier_wait fault", "latency", "barrier_wait"),
        ("copy", "unknown", "No verdict"),
    ],
)
def test_the_verdict_does_not_praise_wasted_work(name, bound, part):
    launch = recording(name).launch
    verdict = judge(Evidence([launch], launch.duration_us, 132, profiled=[kernel(name)]))
    assert verdict.bound == bound and part in verdict.sentence


def test_a_fault_in_a_minor_kernel_is_no_verdict():
    work = [recording(name).launch for name in ("matmul", "cuda_tail_wave fault")]
    assert (
        judge(Evidence(work, 1600, 132, profiled=[kernel("matmul"), kernel("cuda_tail_wave fault")])).bound == "unknown"
    )


def test_a_profile_prints_the_longest_kernel_first_and_keeps_source_as_text():
    recorded = recording("cuda_uncoalesced fault")
    odd = dataclasses.replace(recorded, texts={"kernel.cu": {16: "y = a<b>c; \x1b[2J [red]"}})
    found = Profile((kernel("triton_atomic_contention fix"), kernel("copy"), analyse(odd)), "H200", "cold")
    text = str(pickle.loads(pickle.dumps(found)))
    assert text.index("scale_matrix") < text.index("copy:") and "Not shown: 1 more kernel" in text
    assert "1. uncoalesced at kernel.cu:16 (a fix may give 8×): y = a<b>c; \\x1b[2J [red]" in text
    assert "33,554,432 sectors (8.0× ideal)" in text and "stores finishing 100%" in text
    assert "a&lt;b&gt;c" in found._repr_html_() and "a&lt;b&gt;c" in found[2]._repr_html_()
