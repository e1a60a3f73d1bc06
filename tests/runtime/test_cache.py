import os

import numpy as np
import pytest

import kgauge as kg
from kgauge.runtime.compile import cache
from kgauge.runtime.compile.cubin import compile_cubin
from kgauge.runtime.compile.program import Program

from processes import run_python


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("KGAUGE_CACHE_DIR", str(tmp_path))
    cache._memory.clear()
    return tmp_path / "kernels"


def test_an_entry_is_built_once_and_a_damaged_one_again(entries):
    builds = []

    def fetch():
        cache._memory.clear()
        return cache.cached("key", lambda: builds.append(1) or cache.Artifact(b"code", {"a": 1}))

    assert fetch() == fetch() == (b"code", {"a": 1})
    assert len(builds) == 1
    for damaged in (b"", (entries / "key").read_bytes()[:-1]):
        (entries / "key").write_bytes(damaged)
        assert fetch().code == b"code"
    assert len(builds) == 3


def test_source_options_and_target_each_have_their_own_entry(entries):
    program = Program("__global__ void k() {}", "k")
    variants = [program, program._replace(source=program.source + " "), program._replace(options=("-DA",))]
    for variant in [*variants, program]:
        compile_cubin(variant, "sm_90")
    compile_cubin(program, "sm_80")
    assert len(list(entries.iterdir())) == 4


@pytest.mark.parametrize("flag", ["-lineinfo", "--generate-line-info"])
def test_a_user_may_ask_for_the_line_information_that_every_build_has(flag):
    assert b".debug_line" in compile_cubin(Program("__global__ void k() {}", "k", options=(flag,)), "sm_90").code


def test_an_edit_to_a_nested_header_is_seen(tmp_path):
    (tmp_path / "outer.h").write_text('#include "inner.h"')
    x = np.zeros(1, "i")
    for value in (1, 2):
        (tmp_path / "inner.h").write_text(f"#define VALUE {value}")
        source = "#include <outer.h>\n__global__ void k(int* x) { *x = VALUE; }"
        kg.Kernel(source, "k", include_dirs=[tmp_path]).launch(1, 1, x)
        assert x[0] == value


def test_a_cache_that_cannot_be_written_only_warns(entries, caplog):
    entries.write_text("a file where the directory should be")
    assert cache.cached("key", lambda: cache.Artifact(b"code", {})).code == b"code"
    assert "KGAUGE_CACHE_DIR" in caplog.text


def test_pruning_keeps_the_newest_entries(tmp_path):
    for age in range(5):
        (tmp_path / str(age)).write_bytes(b"x" * 10)
        os.utime(tmp_path / str(age), (1000 - age, 1000 - age))
    cache.prune(tmp_path, 25)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]


def test_threads_may_make_a_processs_first_compile_together():
    done = run_python(
        "-c",
        """from concurrent.futures import ThreadPoolExecutor
from kgauge.runtime.compile.nvrtc import run_nvrtc
outputs = ThreadPoolExecutor(6).map(lambda _: run_nvrtc("", "a.cu", ["-arch=sm_90"], [], "PTX"), range(6))
print([output.log for output in outputs if output.code is None])""",
    )
    assert done.stdout == "[]\n", done.stderr
