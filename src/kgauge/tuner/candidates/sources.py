"""A digest of a candidate's code and of all that it calls, which changes when any of it is edited.

Python functions count by their bytecode, so comments and moved lines do not matter. Installed packages count by their
version. Data that can change while a program runs, such as arrays and the numbers in a list, does not count.
"""

import enum
import functools
import hashlib
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from kgauge.bytecode import UNASSIGNED, cell_content, cells, nested_codes, operands
from kgauge.runtime.arrays.libraries import library_of
from kgauge.runtime.compile.program import scan_includes
from kgauge.runtime.kernel import Kernel
from kgauge.verify.tolerances import Close

_MAX_VISITS, _MAX_ITEMS, _MAX_DEPTH = 20_000, 256, 60
_LIBRARY_ROOTS = (*(sysconfig.get_path(name) for name in ("stdlib", "platstdlib")), str(Path(__file__).parents[2]))
# Where the wrappers of installed packages keep the user's function or constant.
_WRAPPED = ("__wrapped__", "fn", "_src", "_init_fn", "py_func", "value", "values")
OWN_COMPILER = "kgauge"
# Stands for kgauge's own headers, so that an upgrade keeps the entries of a kernel that includes one.
_OWN_HEADERS = bytes.fromhex("798dd747ddb9c4a7da3c200dc58fbb36df315f2a0c946632ca43cd19be8f2b13")


class Source(NamedTuple):
    digest: str
    packages: tuple[str, ...]  # installed ones that the code uses; OWN_COMPILER if kgauge compiles its kernels


class Reach(NamedTuple):
    """What a digest has covered."""

    codes: frozenset[CodeType]
    file: Path | None  # the candidate's own
    home: frozenset[str]  # packages that count by their code even if they are installed


def is_installed(path: str) -> bool:
    return path.startswith((*_LIBRARY_ROOTS, "<frozen")) or "-packages/" in path


def _is_constant(value: Any) -> bool:
    simple = value is None or isinstance(value, int | float | complex | str | bytes | enum.Enum | range | Close)
    return simple or type(value).__name__ == "dtype" or type(value).__module__ == "numpy.dtypes"


class _Walk:
    def __init__(self, home: set[str]) -> None:
        self.home = home
        self._seen: dict[object, Any] = {}
        self.parts: list[str] = []
        self.packages: set[str] = set()
        self.codes: list[CodeType] = []

    def _is_own(self, module_name: str | None, path: str | None) -> bool:
        package = str(module_name).partition(".")[0]
        if package in self.home or (path is not None and not is_installed(path)):
            return True
        self.packages.add(package)
        return False

    def visit(self, value: Any, depth: int = 0, *, data: bool = True, names: Iterable[str] = ()) -> None:
        """`names` are the attributes that the referring code may read. Without `data`, only code counts."""
        if _is_constant(value):
            self.parts += [repr(value)] * data
        elif isinstance(value, tuple | frozenset):
            for item in (value if isinstance(value, tuple) else sorted(value, key=repr))[:_MAX_ITEMS]:
                self.visit(item, depth + 1, data=data)
        elif isinstance(value, ModuleType):
            if self._is_own(value.__name__, getattr(value, "__file__", None)):
                for name in names:
                    if name in vars(value) and self._is_new((id(value), name), value, depth):
                        self.visit(vars(value)[name], depth + 1, names=names)
        elif library_of(value) is None and self._is_new(id(value), value, depth):
            self._visit_object(value, depth + 1, data)

    def _is_new(self, identity: object, value: Any, depth: int) -> bool:
        if identity in self._seen or len(self._seen) > _MAX_VISITS or depth > _MAX_DEPTH:
            return False
        self._seen[identity] = value  # which keeps its id taken
        return True

    def _visit_object(self, value: Any, depth: int, data: bool) -> None:
        if isinstance(value, FunctionType):
            self._visit_function(value, depth)
        elif isinstance(value, Kernel):
            program = value._program
            self.parts.append(repr((*program._replace(include_dirs=()), scan_includes(program, _OWN_HEADERS).digest)))
            self.packages.add(OWN_COMPILER)
        elif isinstance(value, functools.partial):
            self.visit((value.func, value.args, tuple(value.keywords.items())), depth, data=data)
        elif isinstance(value, MethodType):
            self.visit((value.__func__, value.__self__), depth)
        elif isinstance(value, staticmethod | classmethod | property):
            self.visit(value.fget if isinstance(value, property) else value.__func__, depth)
        elif isinstance(value, list | dict):
            # Not by a subclass's own methods: a lazy table, as transformers has, would import all that it names.
            for item in list(dict.values(value) if isinstance(value, dict) else list.__iter__(value))[:_MAX_ITEMS]:
                if callable(item) or isinstance(item, Kernel | list | dict):
                    self.visit(item, depth, data=False)
        elif isinstance(value, type):
            for base in value.__mro__:
                if self._is_own_class(base):
                    self.visit(tuple(v for n, v in vars(base).items() if callable(v) or not n.startswith("_")), depth)
        else:
            self._visit_instance(value, depth)

    def _is_own_class(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        unfiled = module is None or kind.__module__ == "__main__"
        return self._is_own(kind.__module__, "" if unfiled else getattr(module, "__file__", None))

    def _visit_instance(self, value: Any, depth: int) -> None:
        attributes = getattr(value, "__dict__", {})
        if self._is_own_class(type(value)):
            self.visit((type(value), *attributes.values()), depth)
            return
        self.visit(tuple(attributes[name] for name in _WRAPPED if name in attributes), depth)
        if "_tunable" in attributes:  # another autotuned function
            self.visit(tuple(attributes["_tunable"].code()), depth)
        elif type(value).__name__ == "Fused":
            self.packages.add(OWN_COMPILER)
        elif callable(value) and isinstance(name := getattr(value, "__name__", None), str):
            self.parts.append(name)

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        if not self._is_own(function.__module__, function.__code__.co_filename):
            self.parts.append(function.__qualname__)
            self.visit(vars(function).get("__wrapped__"), depth)
            return
        codes = list(nested_codes(function.__code__))
        self.codes += codes
        for code in codes:
            self.parts += [code.co_code.hex(), *code.co_names, *code.co_varnames[: code.co_argcount]]
            self.visit(tuple(constant for constant in code.co_consts if not isinstance(constant, CodeType)), depth)
        state = operands(function.__code__, "STORE_GLOBAL", "STORE_DEREF")
        names = list(dict.fromkeys(name for code in codes for name in code.co_names))
        read = {name: function.__globals__.get(name) for name in operands(function.__code__, "LOAD_GLOBAL")}
        read |= {name: value for name, cell in cells(function) if (value := cell_content(cell)) is not UNASSIGNED}
        for name, value in read.items():
            if name not in state:
                self.visit(value, depth, names=names)
        for name in filter(None, operands(function.__code__, "IMPORT_NAME")):
            self.visit(_module_file(name), depth)
        self.visit((function.__defaults__, tuple((function.__kwdefaults__ or {}).values())), depth)


def _module_file(name: str) -> str:
    """A module that a function imports for itself may not be loaded yet, so it counts by its text."""
    relative = Path(*name.split("."))
    for folder in (folder for folder in sys.path if not is_installed(f"{folder}/")):
        for path in (folder / relative.with_suffix(".py"), folder / relative / "__init__.py"):
            if path.is_file():
                return hashlib.sha256(path.read_bytes()).hexdigest()
    return name


def _walked(code: list[Any]) -> _Walk:
    first = code[0][0] if isinstance(code[0], tuple) else code[0]
    package = str(getattr(getattr(first, "func", first), "__module__", "")).partition(".")[0]
    walk = _Walk({package} - {"kgauge", "torch", "cupy", "numpy", "jax", "triton", "builtins", "functools"})
    for item in code:
        walk.visit(item)
    return walk


def reach_of(code: list[Any]) -> Reach:
    walk = _walked(code)
    file = next((Path(found.co_filename).resolve() for found in walk.codes), None)
    return Reach(frozenset(walk.codes), file, frozenset(walk.home))


def source_of(code: list[Any]) -> Source:
    walk = _walked(code)
    digest = hashlib.sha256("\0".join(walk.parts).encode(errors="backslashreplace")).hexdigest()[:24]
    return Source(digest, tuple(sorted(walk.packages - sys.stdlib_module_names)))
