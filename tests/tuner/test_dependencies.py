"""A stored entry does not outlive an edit to anything that its tuning run executed or read."""

import builtins
import importlib
import io
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import kgauge as kg
from kgauge.tuner.candidates import dependencies
from kgauge.tuner.candidates.dependencies import Dependencies
from kgauge.tuner.candidates.sources import reach_of
from kgauge.tuner.store.directory import Store
from kgauge.tuner.store.entries import read_entries

from processes import run_python

MAIN = """
import functools, importlib, pathlib
import kgauge as kg
{top}

@kg.autotune({{"n": [1, 2]}}, key=lambda x: x.size, {options})
def tuned(x, n):
    {body}

def unrelated():
    return "UNRELATED"
"""
FUNCTION = "def value():\n    return EDITED\n\ndef unrelated():\n    return 'UNRELATED'\n"
LAZY = "from ops import kernels; return kernels.value()"
CLASS = "class Op:\n    {}\n    def _value(self):\n        return EDITED\n"
# The top of the main file, the candidate's body, and the other files.
PROGRAMS = {
    "import in the call": ("", LAZY, {"ops/kernels.py": FUNCTION}),
    "dotted import": ("", "import ops.sub.k; return ops.sub.k.N", {"ops/sub/k.py": "N = EDITED"}),
    "its own import": (
        "",
        LAZY,
        {"ops/kernels.py": "from .sizes import N\nM = 2 * N\ndef value():\n    return M", "ops/sizes.py": "N = EDITED"},
    ),
    "star import": (
        "",
        "from ops import N; return N",
        {"ops/__init__.py": "from .a import *", "ops/a.py": "N = EDITED"},
    ),
    "table": ("", "from ops.k import T; return T['n']", {"ops/k.py": "T = {}\nT['n'] = EDITED"}),
    "computed at import": (
        "",
        "from ops.k import N; return N",
        {"ops/k.py": "from . import a\ndef size():\n    return a.N\nN = size()", "ops/a.py": "N = EDITED"},
    ),
    "private property": (CLASS.format("@property"), "return Op()._value", {}),
    "private class method": (CLASS.format("@classmethod"), "return Op._value()", {}),
    "cached property": (CLASS.format("@functools.cached_property"), "return Op()._value", {}),
    "private constant": (
        "class Op:\n    _N = EDITED\n    def value(self):\n        return self._N",
        "return Op().value()",
        {},
    ),
    "singledispatch": (
        "@functools.singledispatch\ndef f(x):\n    pass\n@f.register(int)\ndef _(x):\n    return EDITED",
        "return f(n)",
        {},
    ),
    "getattr": (
        "from ops import kernels",
        "return getattr(kernels, 'val' + 'ue')()",
        {"ops/kernels.py": FUNCTION[:30]},
    ),
    "getattr of a constant": ("from ops import k", "return getattr(k, 'N%d' % 1)", {"ops/k.py": "N1 = EDITED"}),
    "import_module": ("import ops.k", "return importlib.import_module('ops.' + 'k').N", {"ops/k.py": "N = EDITED"}),
    "kernel that is only launched": (
        "",
        "from ops.k import outer; return 1",
        {"ops/k.py": "jit = id\ndef inner():\n    return EDITED\n@jit\ndef outer():\n    inner()"},
    ),
    "file beside it": (
        "HERE = pathlib.Path(__file__).parent",
        "return (HERE / 'k.cu').read_text()",
        {"k.cu": "EDITED"},
    ),
    "file in the directory": ("", "with open('k.json') as file: return file.read()", {"k.json": "EDITED"}),
    "file that a library reads": (
        "import jinja2",
        "return jinja2.Environment(loader=jinja2.FileSystemLoader('.')).get_template('k.cu').render()",
        {"k.cu": "EDITED"},
    ),
    "one config's file": ("", "return len(pathlib.Path(f'{n}.cu').read_text())", {"1.cu": "0", "2.cu": "EDITED"}),
}


class Project:
    """Each `tunes` imports it afresh, as a new process would."""

    def __init__(self, folder, monkeypatch, top, body, files, options=""):
        self.folder, self._monkeypatch = folder, monkeypatch
        self._files = {"ops/__init__.py": "", "program.py": MAIN.format(top=top, body=body, options=options), **files}
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        self.write()

    def write(self, edited=1, unrelated="a", comment=""):
        for name, text in self._files.items():
            (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            text = text.replace("EDITED", str(edited)).replace("UNRELATED", unrelated)
            # The key holds the whole text of a module that an import statement in the candidate names.
            path.write_text(comment * (name in ("program.py", "ops/kernels.py")) + text)

    def tunes(self, *sizes, after_import=int):
        with self._monkeypatch.context() as patch:
            patch.syspath_prepend(self.folder)
            patch.chdir(self.folder)
            try:
                tuned = importlib.import_module("program").tuned
                after_import()
                for size in sizes or [1]:
                    tuned(np.ones(size))
                return tuned.last_result is not None
            finally:
                for name in [name for name in sys.modules if name.partition(".")[0] in ("program", "ops")]:
                    del sys.modules[name]


@pytest.fixture
def project(tmp_path, monkeypatch):
    return lambda *parts, **options: Project(tmp_path / "project", monkeypatch, *parts, **options)


@pytest.mark.parametrize("parts", PROGRAMS.values(), ids=PROGRAMS)
def test_an_edit_voids_the_entry_and_nothing_else_does(project, parts):
    files = project(*parts)
    assert [files.tunes(), files.tunes()] == [True, False]
    files.folder = shutil.copytree(files.folder, files.folder.with_name("moved"))
    files.write(unrelated="b", comment="# a comment\n\n")
    assert not files.tunes()
    files.write(edited=2)
    assert [files.tunes(), files.tunes()] == [True, False]


@pytest.mark.parametrize("first_run", [(1, 2), (1,)], ids=["one process", "after a hit"])
def test_a_file_that_is_read_once_counts_for_every_key(project, first_run):
    top = "@functools.cache\ndef text():\n    return pathlib.Path('k.cu').read_text()"
    files = project(top, "return text()", {"k.cu": "EDITED"})
    files.tunes(*first_run)
    files.tunes(1, 2)
    files.write(edited=2)
    assert files.tunes(2)


@pytest.mark.parametrize("options", ["build=lambda config: pathlib.Path('k.cu').read_text()", "isolate=True"])
def test_builds_and_workers_are_recorded_too(project, options):
    body = "return 1" if "build" in options else "return pathlib.Path('k.cu').read_text()"
    files = project("", body, {"k.cu": "EDITED"}, options=options)
    assert [files.tunes(), files.tunes()] == [True, False]
    assert list(Store().entries()[0].depends_on) == ["file $PWD/k.cu"]


def test_a_file_that_was_edited_after_its_import_is_not_taken_for_the_one_that_ran(project):
    files = project("import ops.kernels", LAZY, {"ops/kernels.py": FUNCTION})
    files.tunes(after_import=lambda: files.write(edited=2))
    assert files.tunes()


def test_code_that_did_not_run_is_not_followed(project):
    kernels = (
        "from . import far\nclass Op:\n    def value(self):\n        return 1\n    def other(self):\n        far.N"
    )
    files = {"ops/kernels.py": kernels, "ops/far.py": "N = 1"}
    assert project("", "from ops import kernels; return kernels.Op().value()", files).tunes()
    assert list(Store().entries()[0].depends_on) == ["Op in module ops.kernels"]


def test_logs_and_system_files_do_not_count(project):
    body = "open('log', 'a').close(); open('log').close(); open('/proc/uptime').close(); return 1"
    assert project("", body, {}).tunes()
    assert Store().entries()[0].depends_on == {}


def test_a_name_and_a_version_are_the_users_word(project):
    files = project("", LAZY, {"ops/kernels.py": FUNCTION}, options="name='f', version=1")
    files.tunes()
    files.write(edited=2)
    assert not files.tunes()


def test_a_void_entry_is_no_nearest_shape(project, caplog):
    files = project("import os", LAZY, {"ops/kernels.py": FUNCTION}, options="on_miss='nearest'")
    with kg.tuning():
        files.tunes()
    files.tunes(2)
    files.write(edited=2)
    files.tunes(2)
    assert ["nearest" in record.message for record in caplog.records] == [True, False]


def test_an_interrupted_run_does_not_resume_across_an_edit(tmp_path):
    (file := tmp_path / "factor").write_text("3")
    stop = [KeyboardInterrupt]

    def candidate(n):
        if stop and candidate.seen.count(2) > 3:
            raise stop.pop()
        candidate.seen.append(n)
        return int(file.read_text()) if n == 1 else 2

    candidate.seen = []
    with pytest.raises(KeyboardInterrupt):
        kg.tune(candidate, {"n": [0, 1, 2]}, seed=1, default={"n": 0})
    assert 1 in candidate.seen
    file.write_text("2")
    assert {trial.status for trial in kg.tune(candidate, {"n": [0, 1, 2]}, seed=1).trials} == {"ok"}


def test_recording_leaves_open_and_a_debugger_as_they_were():
    seen, before = set(), (builtins.open, io.open, sys.gettrace())

    def debugger(frame, event, argument):
        seen.add(frame.f_code.co_name)

    def raises_once(n, first=[True]):  # noqa: B006
        assert not (n and first and first.pop())

    sys.settrace(debugger)
    try:
        kg.tune(raises_once, {"n": [0, 1]}, check=False)
        assert (builtins.open, io.open, sys.gettrace()) == (*before[:2], debugger)
    finally:
        sys.settrace(before[2])
    assert "raises_once" in seen and not isinstance(builtins.open, types.FunctionType)


def test_a_script_in_a_new_process(project):
    files = project(CLASS.format("@property"), "from ops import kernels; return Op()._value * kernels.N", {})
    files._files["program.py"] += "import numpy\ntuned(numpy.ones(1))\nprint(tuned.last_result is not None)"
    found = []
    for size in (1, 1, 2):
        files._files["ops/kernels.py"] = f"N = {size}"
        files.write()
        found.append(run_python("-B", files.folder / "program.py").stdout.strip())
    assert found == ["True", "False", "True"]
    assert set(Store().entries()[0].depends_on) == {"N in module ops.kernels", "Op in this file"}


def test_the_stored_sample_is_still_understood(project, monkeypatch):
    (entry,) = read_entries(Path(__file__).with_name("tuning-v1-dependencies.json"))
    files = project("", "", {"k.cu": "EDITED"})
    monkeypatch.chdir(files.folder)
    assert Dependencies(reach_of([int])).changed(entry.depends_on) is None
    files.write(edited=2)
    assert Dependencies(reach_of([int])).changed(entry.depends_on) == "file $PWD/k.cu"


@pytest.mark.parametrize("sizes", [(1,), (1, 2)], ids=["one key", "a later key"])
def test_code_that_a_call_has_kept_for_the_next_is_recorded(project, sizes):
    body = "from ops import kernels; KEPT[:] = kernels.unrelated, kernels.value; return KEPT[x.size == {}]()"
    kernels = FUNCTION.replace("value", "helper") + "def value():\n    return helper()\n"
    files = project("KEPT = []", body.format(sizes[-1]), {"ops/kernels.py": kernels})
    files.tunes(*sizes)
    files.write(edited=2)
    assert files.tunes(sizes[-1])


def test_a_lazy_table_is_not_made_to_load_all_that_it_knows(project):
    top = "class Lazy(dict):\n    def values(self):\n        return [importlib.import_module('ops.far')]\nT = Lazy()"
    assert project(top, "return len(T)", {"ops/far.py": "raise SystemError"}).tunes()


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ("from ops.k import N0; return N0", "N0 in module ops.k"),
        ("return len([open(name).close() for name in [*'abcde', 'k.cu']])", "file $PWD/k.cu"),
    ],
    ids=["definitions", "files"],
)
def test_a_run_that_uses_too_much_to_record_says_so(project, monkeypatch, caplog, body, kept):
    monkeypatch.setattr(dependencies, "MAX_OF_A_KIND", 3)
    chain = "N9 = 1\n" + "".join(f"N{i} = N{i + 1}\n" for i in reversed(range(9)))
    with caplog.at_level("INFO", "kgauge"):
        project("", body, {"ops/k.py": chain, **dict.fromkeys([*"abcde", "k.cu"], "")}).tunes()
    (entry,) = Store().entries()
    assert len(entry.depends_on) == 3 and kept in entry.depends_on
    assert "will not void the stored entry" in caplog.text
