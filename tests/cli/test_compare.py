import copy
import json
from pathlib import Path

import numpy as np
import pytest

import kgauge as kg
from kgauge.suite.regression import changes_between
from kgauge.suite.result_files import from_json, read_results, to_json

SAMPLE = Path(__file__).parents[1] / "suite/samples/results_v1.json"


def results(*rows, **environment):
    """Each row is (entry, medians of its runs), or (entry, status)."""
    document = json.loads(SAMPLE.read_text())
    template, document["rows"] = document["rows"][0], []
    document["environment"] |= environment
    for entry, given in rows:
        row = copy.deepcopy(template) | {"entry": entry, "runs": []}
        if isinstance(given, str):
            row["status"] = given
        else:
            spread = np.linspace(0.998, 1.002, 21)
            row["runs"] = [template["runs"][0] | {"samples_us": (us * spread).tolist()} for us in given]
        document["rows"].append(row)
    return document


@pytest.fixture
def compare(cli):
    def run(old, new, *flags):
        for name, document in (("old.json", old), ("new.json", new)):
            Path(name).write_bytes(document if isinstance(document, bytes) else json.dumps(document).encode())
        return cli("compare", "old.json", "new.json", *flags)

    return run


@pytest.mark.parametrize(
    ("old", "new", "flags", "verdict", "status"),
    [
        ([100], [101], [], "ok", 0),
        ([100], [110], [], "regressed", 1),
        ([100], [110], ["--fail-above", "15%"], "ok", 0),
        ([100], [80], [], "improved", 0),
        ([100], [106], [], "unclear", 0),  # tight samples, but one run cannot show how runs differ
        ([100], [106], ["--strict"], "unclear", 1),
        ([100], [106], ["--noise", "0.2%"], "regressed", 1),
        ([100, 100.1, 99.9], [106, 106.1, 105.9], [], "regressed", 1),
        ([100, 115, 90], [112, 125, 99], [], "unclear", 0),
        ([100], "failed", [], "broken", 1),
        ([100], "wrong", [], "broken", 1),
        ("failed", [100], [], "unclear", 0),
    ],
)
def test_verdicts_and_exit_statuses(compare, old, new, flags, verdict, status):
    done = compare(results(("a", old)), results(("a", new)), *flags)
    assert done.status == status
    assert done.out.splitlines()[-1].endswith(f": 1 {verdict}.")


@pytest.mark.parametrize(("cache", "verdict"), [("cold", "unclear"), ("warm", "regressed")])
def test_half_a_microsecond_from_a_cold_cache_may_be_luck(compare, cache, verdict):
    sides = results(("a", [1.34])), results(("a", [1.87]))
    for side in sides:
        side["rows"][0]["runs"][0] |= {"cache": cache, "bias_us": 2.4, "calls_per_sample": 1, "resolution_us": 0.032}
    assert compare(*sides).out.splitlines()[-1].endswith(f": 1 {verdict}.")


def test_rows_on_one_side_are_listed(compare):
    old, new = results(("a", [9]), ("gone", [9]), ("idle", [9])), results(("a", [9]), ("new", [9]), ("idle", "skipped"))
    done = compare(old, new)
    assert done.status == 0 and "2 only old, 1 only new, 1 ok" in done.out and "/ gone" in done.out
    assert compare(old, new, "--strict").status == 1
    assert compare(old, results(("other", [9]))).status == 2


def test_many_rows_do_not_make_false_alarms():
    random = np.random.default_rng(0)

    def run():
        return from_json(json.dumps(results(*((str(n), random.normal(100, 4, 3)) for n in range(40)))), "")

    alarms = [any(c.verdict == "regressed" for c in changes_between(run(), run(), 0, None)) for _ in range(25)]
    assert sum(alarms) <= 2


def test_another_card_is_refused_and_another_timer_is_a_warning(compare):
    old, new = results(("a", [9])), results(("a", [9]), device="Other card")
    done = compare(old, new)
    assert done.status == 2 and "Other card" in done.err and "--any-device" in done.err
    assert compare(old, results(("a", [9]), platform="other")).status == 2
    new["rows"][0]["runs"][0]["timer"] = "globaltimer"
    done = compare(old, new | {"complete": False}, "--any-device")
    assert done.status == 0
    assert all(text in done.out for text in ("Other card", "The timers differ", "cut short"))


def test_markdown_keeps_names_as_text(compare):
    name = "a|b <img> *c*\n@d"
    out = compare(results((name, [100])), results((name, [120])), "--markdown").out
    assert r"/ a\|b \<img\> \*c\* \@d | 100.00 | 120.00 | +20.0% |" in out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_that_was_saved_again_reads_the_same(tmp_path, encoding):
    text = json.dumps(json.loads(SAMPLE.read_text()), indent="\t", sort_keys=True, ensure_ascii=False)
    (tmp_path / "again.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_results(tmp_path / "again.json") == read_results(SAMPLE)


def test_version_1_still_reads_and_is_written_back_unchanged():
    sample = read_results(SAMPLE)
    assert [row.status for row in sample.rows] == ["ok", "ok", "skipped"]
    assert sample.rows[0].measurement.median_us == pytest.approx(json.loads(SAMPLE.read_text())["rows"][0]["median_us"])
    assert from_json(to_json(sample), "") == sample


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not JSON"),
        (SAMPLE.read_bytes()[:900], "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b"[1]", 'lacks "format": "kgauge-results"'),
        (results() | {"version": 2}, "format version 2"),
        (results(("a", [float("nan")])), "at `$.rows[0].runs[0].samples_us[0]`"),
        (results(("a", [-1])), "Expected `float` >= 1e-09"),
        (results(("a", [])), '"runs" is empty'),
    ],
    ids=range(8),
)
def test_a_damaged_or_newer_file_is_refused(compare, data, message):
    done = compare(results(("a", [9])), data)
    assert done.status == 2 and "new.json" in done.err and message in done.err


def test_no_damage_to_any_field_escapes_as_another_error():
    document = json.loads(SAMPLE.read_text())
    row, refused = document["rows"][1], 0
    for fields in (document, document["environment"], row, row["runs"][0]):
        for name, before in list(fields.items()):
            for fields[name] in (None, "x", -1, 0, 10**400, [], [None], {"a": []}, True):
                try:
                    changes_between(*[from_json(json.dumps(document), "")] * 2, 0.05, None)
                except kg.StoredDataError:
                    refused += 1
            fields[name] = before
    assert refused > 200


@pytest.mark.parametrize("text", ["5", "0.05", "-5%", "five%", "nan%", "2,5%"])
def test_a_threshold_must_be_a_percentage(compare, text):
    done = compare(results(("a", [9])), results(("a", [9])), f"--fail-above={text}")
    assert done.status == 2 and "such as 5%" in done.err


def test_a_missing_file(cli):
    done = cli("compare", "absent.json", SAMPLE)
    assert done.status == 2 and "Cannot read absent.json" in done.err


@pytest.mark.parametrize("new_us", [50, 100, 200])
@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({"mode": "graph"}, "the mode was loop, and is graph"),
        ({"cache": "rotate"}, "the cache was"),
        ({"timer": "cupti"}, "the timer was"),
        ({"warnings": [{"code": "no_gpu_work", "message": ""}]}, "the new row did no work"),
    ],
)
def test_rows_that_were_measured_differently_get_no_verdict(compare, change, note, new_us):
    old, new = results(("a", [100])), results(("a", [new_us]))
    for document, fields in ((old, {}), (new, change)):
        document["rows"][0]["runs"][0] |= {"mode": "loop", "timer": "cuda_event", **fields}
    done = compare(old, new)
    assert done.status == 0 and done.out.splitlines()[-1].endswith(": 1 unclear.") and note in done.out


def test_a_row_whose_calls_have_turned_uneven_is_not_ok(compare):
    old, new = results(("a", [100])), results(("a", [100]))
    uneven = {"samples_us": [100, 100, 100, 100, 2000] * 8, "warnings": [{"code": "uneven", "message": ""}]}
    new["rows"][0]["runs"][0] |= uneven
    assert "the mean is 480.00 µs" in compare(old, new).out
    assert compare(new, new).out.splitlines()[-1].endswith(": 1 ok.")
