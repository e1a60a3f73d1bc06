"""Rules for the shape of the source tree."""

import ast
import collections
import re

import pytest

from processes import ROOT

PACKAGE = ROOT / "src" / "kgauge"
MAX_MODULES = 14
LIBRARIES = ("torch", "functorch", "triton", "cupy", "cupyx")


@pytest.fixture(scope="module")
def modules():
    found = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
    assert len(found) > 100
    return found


def test_no_folder_has_too_many_modules(modules):
    counts = collections.Counter(str(path.parent) for path in modules if path.name != "__init__.py")
    assert {folder: count for folder, count in counts.items() if count > MAX_MODULES} == {}


def test_no_public_class_name_is_defined_in_two_modules(modules):
    homes = collections.defaultdict(set)
    for path, tree in modules.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].add(str(path))
    assert "Kernel" in homes
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def private_names(tree):
    """The libraries' dotted names with a private part: imported, read as attributes, or spelt in a string."""
    names, aliases = set(), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            aliases |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
            names |= {prefix + alias.name for alias in node.names}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(node.value)
        elif isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            names.add(f"{aliases.get(root, root)}.{rest}")
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            root, dot, rest = ast.unparse(node.args[0]).partition(".")
            names.add(f"{aliases.get(root, root)}{dot}{rest}.{getattr(node.args[1], 'value', '')}")
    private = re.compile(rf"({'|'.join(LIBRARIES)})(\.\w+)*\._(?!_\w+__\b)")
    return sorted(filter(private.match, names))


@pytest.mark.parametrize(
    ("code", "private"),
    [
        ("torch._C.f()", True),
        ("import cupy._core", True),
        ("from triton.runtime._async_compile import active_mode", True),
        ("from torch import _dynamo", True),
        ("import triton.language as tl; tl._x", True),
        ("sys.modules.get('torch._dynamo')", True),
        ("getattr(torch.cuda, '_sleep')", True),
        ("torch.__version__, torch.Tensor.add_, self._torch, self.torch._x", False),
    ],
)
def test_private_names_are_recognised(code, private):
    assert bool(private_names(ast.parse(code))) == private


def test_other_libraries_private_names_are_only_in_compat(modules):
    found = {path: names for path, tree in modules.items() if (names := private_names(tree))}
    assert {path.name for path in found if path.parts[0] == "compat"} >= {"torch.py", "triton.py", "cupy.py"}
    assert {str(path): names for path, names in found.items() if path.parts[0] != "compat"} == {}
