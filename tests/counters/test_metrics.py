"""Against the real CUPTI, which knows each chip's metrics without a GPU."""

import pytest

import kgauge as kg
from kgauge.counters.analysis import traffic
from kgauge.counters.live.collector import one_pass_schedule
from kgauge.counters.metrics import overview
from kgauge.counters.metrics.catalog import catalog_of, parse_names
from kgauge.counters.metrics.overview import COMPUTE, DRAM, L2_HITS, MEMORY, OVERVIEW
from kgauge.errors import CountersError, InputError

from processes import run_kgauge


@pytest.fixture
def hopper():
    return catalog_of("GH100")


@pytest.mark.parametrize("metrics, passes", [(OVERVIEW, 9), ([COMPUTE], 8), ([MEMORY], 5), ([L2_HITS], 2), ([DRAM], 1)])
def test_passes_are_those_that_hopper_ran(hopper, metrics, passes):
    assert hopper.schedule(metrics).passes == passes


@pytest.mark.parametrize("chip", ["TU102", "GA100", "AD102", "GH100", "GB100", "GB202", "GB20B"])
def test_the_live_set_fits_one_pass(chip):
    schedule = one_pass_schedule(catalog_of(chip), "live")
    assert schedule.passes == 1 and overview.OCCUPANCY in schedule.metrics


def test_a_live_list_of_several_passes_is_refused_with_a_subset_that_fits(hopper):
    with pytest.raises(CountersError, match=f"need 8 passes.*This subset fits: {DRAM}\\. "):
        one_pass_schedule(hopper, [COMPUTE, DRAM])
    with pytest.raises(CountersError, match="None of them fits alone"):
        one_pass_schedule(hopper, COMPUTE)


@pytest.mark.parametrize(
    "typed, meant",
    [
        ("dram__bytes_raed.sum", "dram__bytes_read.sum"),
        ("dram_bytes_read.sum", "dram__bytes_read.sum"),
        ("dram__bytes_read", "dram__bytes_read.sum"),
        ("DRAM__BYTES_READ.SUM", "dram__bytes_read.sum"),
        ("sm__throughput.avg.pct_of_peak_sustained_elpased", COMPUTE),
        ("L2 hit rate", L2_HITS),
    ],
)
def test_a_misspelt_metric_gets_suggestions(hopper, typed, meant):
    with pytest.raises(InputError, match=f"Did you mean {meant}"):
        hopper.schedule([typed])


@pytest.mark.parametrize("name", ["x" * 100_000, "dram__bytes_read.sum\0", "\ud800", "."])
def test_nonsense_is_refused_in_a_short_message(hopper, name):
    with pytest.raises(InputError, match="does not exist") as caught:
        hopper.schedule([name])
    assert len(str(caught.value)) < 600


def test_names_come_as_a_list_or_with_commas():
    assert parse_names(" a, b,a,") == parse_names(["a", "b"]) == ("a", "b")
    for bad in ([], "", [1], 7, [f"m{n}" for n in range(513)]):
        with pytest.raises(InputError):
            parse_names(bad)


def test_every_metric_that_kgauge_names_exists_on_hopper(hopper):
    assert overview.MEANINGS and all(map(hopper.has, overview.MEANINGS))
    assert "sm__ops_path_tensor_src_bf16_dst_fp32.sum" in traffic.flop_metrics(hopper)


def test_search_takes_parts_globs_and_full_names(hopper):
    assert [m.name for m in hopper.search("dram__bytes_r*")] == ["dram__bytes_read"]
    assert [(m.name, m.kind) for m in hopper.search(L2_HITS)] == [("lts__t_sector_hit_rate", "ratio")]
    assert "dram__bytes_read" in [m.name for m in hopper.search("bytes read from DRAM")]


def test_the_command_lists_all_three_kinds():
    done = run_kgauge("metrics", "--chip", "gh100")
    assert done.returncode == 0, done.stderr
    for text in ("Chip: GH100", "Counter metrics", "Ratio metrics", "Throughput metrics", ".sum.per_second"):
        assert text in done.stdout
    assert "dram__bytes_read  [byte]  # of bytes read from DRAM" in done.stdout


def test_the_command_counts_passes():
    assert run_kgauge("metrics", "--chip", "GH100", "--passes", ",".join(OVERVIEW)).stdout == "9 passes on the GH100\n"


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["metrics", "--chip", "H100"], "It knows: "),
        (["metrics", "--chip", "GH100", "dram__bytes_raed"], "Did you mean dram__bytes_read"),
        (["metrics"], "--chip GH100"),
        (["count", __file__], "need an NVIDIA GPU"),
    ],
)
def test_bad_input_exits_2(arguments, message):
    done = run_kgauge(*arguments)
    assert done.returncode == 2 and message in done.stderr


def test_sim_has_no_counters():
    with pytest.raises(kg.KgaugeError, match="sim platform has none"):
        kg.count(lambda: None)
