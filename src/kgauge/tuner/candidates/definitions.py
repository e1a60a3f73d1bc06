"""The top-level definitions of a Python file, and where a module's file is. Nothing here imports or runs anything."""

import ast
import collections
import dis
import functools
import hashlib
import importlib.util
import inspect
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType

from kgauge.bytecode import nested_codes

EVERYTHING = "*"


class Definitions:
    """The statements that give each top-level name its value. Comments and layout do not count."""

    def __init__(self, text: bytes) -> None:
        with warnings.catch_warnings(action="ignore"):  # importing the file has shown them
            self._tree = ast.parse(text)
        self._statements = [part for statement in self._tree.body for part in _parts(statement)]
        self._compiled: dict[ast.stmt, CodeType] = {}
        self._by_name: dict[str, list[ast.stmt]] = collections.defaultdict(list)
        for statement in self._statements:
            for name in set(_names_set_by(statement)):
                self._by_name[name].append(statement)

    def statements(self, name: str) -> list[ast.stmt]:
        """A name that no statement sets may come from an `import *`."""
        if name == EVERYTHING:
            return self._statements
        return self._by_name.get(name) or self._by_name.get(EVERYTHING, [])

    def digest(self, name: str) -> str:
        return digest_of_bytes("\n".join(map(ast.dump, self.statements(name))).encode())

    def name_around(self, line: int) -> str:
        """One whose statements include this line."""
        found = (name for name, statements in self._by_name.items() for s in statements if line in _lines_of(s))
        return min(found, key=lambda name: (len(self._by_name[name]), name), default=EVERYTHING)

    def holds(self, code: CodeType) -> bool:
        return code in self._codes

    @functools.cached_property
    def _codes(self) -> frozenset[CodeType]:
        return frozenset(nested_codes(_compile(self._tree.body)))

    def compiled(self, statement: ast.stmt) -> CodeType:
        return self._compiled.get(statement) or self._compiled.setdefault(statement, _compile([statement]))

    def unrecorded_code(self, statement: ast.stmt, *, called: bool) -> tuple[list[CodeType], bool]:
        """What of a statement runs at import, or is compiled for the GPU; and whether it may call what it names."""
        codes = list(nested_codes(self.compiled(statement)))
        if isinstance(statement, ast.FunctionDef) and (
            called or "jit" in str(list(map(ast.dump, statement.decorator_list)))
        ):
            return codes, True
        at_import = [
            code for code in codes if not code.co_flags & inspect.CO_OPTIMIZED or code.co_name.endswith("comp>")
        ]
        return at_import, isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign)


definitions_in = functools.lru_cache(maxsize=256)(Definitions)


def digest_of_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _compile(statements: list[ast.stmt]) -> CodeType:
    with warnings.catch_warnings(action="ignore"):
        return compile(ast.Module(statements, []), "", "exec", dont_inherit=True)


def _lines_of(statement: ast.stmt) -> range:
    first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
    return range(first, (statement.end_lineno or first) + 1)


def _parts(statement: ast.stmt) -> list[ast.stmt]:
    """An import of several names is one import for each."""
    if isinstance(statement, ast.If) and ast.unparse(statement.test).endswith("TYPE_CHECKING"):
        return [part for other in statement.orelse for part in _parts(other)]
    if not isinstance(statement, ast.Import | ast.ImportFrom):
        return [statement]
    return [ast.copy_location(type(statement)(**{**vars(statement), "names": [a]}), statement) for a in statement.names]


def _names_set_by(node: ast.AST) -> Iterator[str]:
    """`table[key] = …`, `table.update(…)` and `@table.register` all count as setting `table`."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            yield node.name
            yield from (name for each in node.decorator_list if "register" in ast.dump(each) for name in _root(each))
        case ast.alias():
            yield node.asname or node.name.partition(".")[0]
        case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            yield from _root(node)
        case ast.Expr(ast.Call(ast.Attribute(owner))):
            yield from _root(owner)
        case ast.stmt() | ast.ExceptHandler() | ast.withitem() | ast.match_case() | ast.Tuple() | ast.List():
            for child in ast.iter_child_nodes(node):
                yield from _names_set_by(child)


def _root(node: ast.AST) -> list[str]:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return [node.id] if isinstance(node, ast.Name) else []


def names_read(codes: Iterable[CodeType]) -> set[str]:
    steps = (step for code in codes for step in dis.get_instructions(code))
    return {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def imports_in(codes: Iterable[CodeType], package: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each module's full name, and the names that are taken from it."""
    for code in codes:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, taken, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                base = package.rsplit(".", level.argval - 1)[0] if level.argval else ""
                yield ".".join(filter(None, (base, step.argval))), taken.argval or ()


def file_of(module: str) -> Path | None:
    """The Python file that importing `module` has loaded, or would load."""
    file = _place_of(module)[0]
    return Path(file).resolve() if file and file.endswith(".py") else None


def places_of(module: str) -> list[str]:
    file, folders = _place_of(module)
    return [file] if file else folders


def submodules_of(module: str) -> set[str]:
    """Folders count without an `__init__.py` too."""
    folders = [Path(folder) for folder in _place_of(module)[1]]
    return {path.stem for folder in folders if folder.is_dir() for path in folder.iterdir()}


def _place_of(module: str) -> tuple[str | None, list[str]]:
    """Its file, and the folders of its submodules."""
    if loaded := sys.modules.get(module):
        return getattr(loaded, "__file__", None), list(vars(loaded).get("__path__", ()))
    parent, _, leaf = module.rpartition(".")
    if not parent:
        spec = importlib.util.find_spec(module) if module.isidentifier() else None
        return (spec.origin, list(spec.submodule_search_locations or ())) if spec else (None, [])
    places = [Path(folder, leaf) for folder in _place_of(parent)[1]]
    files = (file for place in places for file in (place / "__init__.py", place.with_suffix(".py")) if file.is_file())
    return next(map(str, files), None), [str(place) for place in places if place.is_dir()]
