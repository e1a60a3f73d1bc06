"""What users get when they install kgauge."""

import os
import pkgutil
import shutil
import subprocess
import sys

import pytest

import kgauge as kg

from processes import ROOT, run_python


def test_importing_loads_no_framework_and_no_cuda_library():
    code = "import sys, kgauge; print(sorted({m.partition('.')[0] for m in sys.modules}))"
    loaded = run_python("-c", code).stdout
    assert "kgauge" in loaded
    assert [name for name in ("torch", "triton", "cupy", "jax", "ray", "scipy", "numpy") if f"'{name}'" in loaded] == []


def test_every_public_name_loads_and_no_top_level_module_would_replace_one():
    names = {name for name in kg.__all__ if callable(getattr(kg, name))}
    assert len(names) == len(kg.__all__) > 40
    assert not names & {module.name for module in pkgutil.iter_modules(kg.__path__)}


def test_every_error_derives_from_one_base():
    errors = [getattr(kg, name) for name in kg.__all__ if name.endswith("Error")]
    assert len(errors) > 10
    assert all(issubclass(error, kg.KgaugeError) for error in errors)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_example_outside_the_checkout(repository, tmp_path, source):
    def run(*command, **options):
        done = subprocess.run(
            [sys.executable, *map(str, command)], cwd=tmp_path, capture_output=True, text=True, **options
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    requirement = f"git+file://{repository}"
    if source == "wheel":
        run("-m", "build", "--no-isolation", "--outdir", tmp_path, repository)  # by way of the sdist
        (requirement,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    run("-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", site, requirement)
    shutil.copy(ROOT / "examples" / "swiglu.py", tmp_path)
    installed = {"env": os.environ | {"PYTHONPATH": str(site), "KGAUGE_CACHE_DIR": str(tmp_path / "cache")}}

    assert "kgauge tma" in run(site / "bin" / "kgauge", "bench", "swiglu.py", **installed)
    assert run("-c", "import kgauge; print(kgauge.__file__)", **installed).startswith(str(site))
    shipped = {path.relative_to(site) for path in (site / "kgauge").rglob("*")}
    assert {path.relative_to(repository / "src") for path in (repository / "src" / "kgauge").rglob("*")} <= shipped
    if source == "wheel":
        code = "import torch; print(torch.compile(lambda x: (x + 1) * 2, backend='kgauge')(torch.ones(1)).item())"
        assert run("-c", code, **installed) == "4.0\n"
