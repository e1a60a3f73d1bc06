"""What a function reads from outside its arguments. A trace freezes those values, so every call checks them.

The tensors of a torch module are the exception: each call reads them afresh, as further arguments.
"""

import array
import collections
import contextlib
import contextvars
import functools
import os
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kgauge.bytecode import UNASSIGNED, cell_content, cells, operands
from kgauge.compat import torch as compat
from kgauge.errors import FuseError
from kgauge.fusion.frontends.names import Names, names_in
from kgauge.fusion.frontends.symbols import is_number, with_symbols
from kgauge.fusion.frontends.traced import is_stand_in
from kgauge.fusion.frontends.tracing import CLOSED_OVER
from kgauge.runtime.arrays.libraries import library_of

# Their functions and constants do not change under a running program.
_FIXED_PACKAGES = {"torch", "numpy", "cupy", "ml_dtypes", "kgauge", *sys.stdlib_module_names} - {"__main__"}
_MAX_VALUES = 50_000
_WHEN_CALLED = {"__call__", "forward", "backward", "setup_context", "__init__", "__wrapped__"}
_ALWAYS = {"__getitem__", "__getattr__", "__iter__", "__len__", "__bool__", "__float__", "__enter__", "__exit__"}
# torch's global modes have getters. Those of the first kind are part of a call's signature.
_IN_SIGNATURE = re.compile(r"is_grad_enabled|is_inference_mode_enabled|get_default_dtype|.*autocast.*")
_GETTER = re.compile(r"(is|are|get)_\w+|\w+_enabled|geterr")
_PLAIN = (bool, int, float, str, bytes, type(None))


class Guard(NamedTuple):
    read: Callable[[Any], Any]
    key: Any
    value: Any

    def holds(self) -> bool:
        try:
            now = self.read(self.key)
        except (LookupError, ValueError, AttributeError):
            return False
        return now is self.value or ((is_number(now) or type(now) is str) and repr(now) == repr(self.value))


class Captures(NamedTuple):
    guards: list[Guard]
    tensors: list[tuple[dict[str, Any], str]]  # where each is kept
    names: Names
    mathematics: list[
        tuple[Callable[[Any], None], Any]
    ]  # what sets a variable that holds math or a part of it, and that

    @contextlib.contextmanager
    def with_symbolic_math(self) -> Iterator[None]:
        """math's functions would take a symbol's value, and so have each new step size traced again."""
        try:
            for assign, value in self.mathematics:
                assign(with_symbols(value))
            yield
        finally:
            for assign, value in self.mathematics:
                assign(value)

    @contextlib.contextmanager
    def replaced(self, values: Sequence[Any]) -> Iterator[None]:
        """With `values` in the tensors' places."""
        before = [holder[name] for holder, name in self.tensors]
        try:
            for (holder, name), value in zip(self.tensors, values, strict=True):
                holder[name] = value
            yield
            for (holder, name), value in zip(self.tensors, values, strict=True):
                if holder.get(name) is not value:
                    raise FuseError(f"It gives the module another {name}. Change it in place, as with copy_.")
        finally:
            for (holder, name), value in zip(self.tensors, before, strict=True):
                holder[name] = value


def find_captures(function: Callable[..., Any]) -> Captures:
    """Follow closures, globals and what the code names. An array on the way is refused, unless a module holds it."""
    names = Names()
    while (walk := _Walk(function, names)).found != names:  # any function may be handed what another one has read
        names = walk.found
    if "type" in names.globals and not names.compared.isdisjoint(("Tensor", "Parameter", "ndarray")):
        raise FuseError("Cannot fuse a function that compares type(x) with an array class. Use isinstance.")
    return Captures(walk.guards, list(walk.tensors.values()), names, walk.mathematics)


class _Reached(NamedTuple):
    value: Any
    path: str
    whole: bool  # whether the code may do anything with it, rather than take parts that it names
    named: bool = True  # if not, the code may well never read it


class _Walk:
    def __init__(self, function: Callable[..., Any], names: Names) -> None:
        self._names = self.found = names
        self.guards: list[Guard] = []
        self.tensors: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
        self.mathematics: list[tuple[Callable[[Any], None], Any]] = []
        self._guarded: set[tuple[int, Any]] = set()
        seen: dict[tuple[object, bool, bool], Any] = {}
        pending = collections.deque([_Reached(function, "", True)])
        while pending:
            value, path, whole, named = at = pending.popleft()
            # A bound method is made anew each time that it is read.
            identity = (id(value.__func__), id(value.__self__)) if type(value) is types.MethodType else id(value)
            if type(value) in _PLAIN or is_number(value) or is_stand_in(value) or (identity, whole, named) in seen:
                continue
            if library_of(value) is not None and named:
                raise FuseError(
                    f"Cannot fuse a function that reads {path.lstrip('.')}, {CLOSED_OVER[0]}. {CLOSED_OVER[1]}"
                )
            if len(seen) > _MAX_VALUES:
                raise FuseError(
                    f"Cannot fuse a function that reaches over {_MAX_VALUES:,} objects. Pass it what it needs."
                )
            seen[identity, whole, named] = value
            pending += () if library_of(value) else self._parts(at)

    def _guard(self, owner: Any, read: Callable[[Any], Any], key: Any) -> Any:
        value = read(key)
        place = id(owner), None if key is owner else key
        if place not in self._guarded and not _is_fixed(value):
            self._guarded.add(place)
            self.guards.append(Guard(read, key, value))
        return value

    def _guard_equal(self, owner: Any, read: Callable[[], Any]) -> None:
        """For a value that is made anew each time."""
        before = read()
        self._guard(owner, lambda _: read() == before, (Guard, "equal"))

    def _by_name(self, value: Any, at: _Reached, name: str, named: bool = True) -> _Reached:
        return _Reached(value, f"{at.path}.{name}", name in self._names.whole or not named, at.named and named)

    def _parts(self, at: _Reached) -> Iterable[_Reached]:
        value = at.value
        if isinstance(value, functools.partial):
            return [at._replace(value=x, whole=True) for x in (value.func, *value.args, *value.keywords.values())]
        if isinstance(value, types.MethodType):
            code, owner = getattr(value.__func__, "__code__", None), value.__self__
            known = code and code.co_argcount and not _is_fixed_package(value.__func__.__module__)
            whole = (
                not (code and known) or code.co_varnames[0] in self._names.whole or "super" in names_in(code).globals
            )
            return [at._replace(value=value.__func__), _Reached(owner, at.path.rpartition(".")[0], whole, at.named)]
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
            return self._of_function(at)
        if isinstance(value, types.ModuleType):
            return self._of_library(at) if _is_fixed(value) else self._of_object(at)
        if isinstance(value, Mapping) and (isinstance(value, dict) or _is_fixed_package(type(value).__module__)):
            return [
                *self._of_mapping(value, at),
                *(self._of_object(at) if hasattr(value, "__dict__") and isinstance(value, dict) else ()),
            ]
        if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
            if isinstance(value, list):
                self._guard_items(value, lambda: value)
            return [
                _Reached(item, f"{at.path}[{k}]", True, at.named)
                for k, item in enumerate(value)
                if type(item) not in _PLAIN
            ]
        if isinstance(value, set | collections.deque | bytearray | array.array):
            before = value.__copy__() if hasattr(value, "__copy__") else value.copy()
            self._guard(value, lambda _: value == before, None)
            return ()
        if isinstance(value, contextvars.ContextVar):
            return [at._replace(value=self._guard(value, value.get, UNASSIGNED), whole=True)]
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module):
            return self._of_module(at)
        return self._of_object(at)

    def _guard_items(self, owner: Any, items: Callable[[], Iterable[Any]]) -> None:
        before = list(items())

        def same(_: Any) -> bool:
            now = list(items())
            return len(now) == len(before) and all(map(_same, now, before))

        self._guard(owner, same, (Guard, "items"))

    def _of_function(self, at: _Reached) -> Iterator[_Reached]:
        function = at.value
        is_users = isinstance(function, types.FunctionType) and not _is_fixed_package(
            function.__globals__.get("__name__")
        )
        if is_users and at.named:
            self.found |= (own := names_in(function.__code__))
            read = function.__globals__.get
            for name in sorted(own.globals):
                if with_symbols(read(name)):
                    self.mathematics.append((functools.partial(function.__globals__.__setitem__, name), read(name)))
                if name in function.__globals__ or not hasattr(sys.modules["builtins"], name):
                    yield self._by_name(self._guard(function.__globals__, read, name), at._replace(path=""), name)
            for name in operands(function.__code__, "IMPORT_NAME"):
                yield from (_Reached(sys.modules.get(x), x, False) for x in (name, name.partition(".")[0]))
            defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
            for name in ("__defaults__", "__kwdefaults__") if defaults else ():
                self._guard(function, functools.partial(getattr, function), name)
            yield from (_Reached(x, "a default argument", True) for x in defaults)
            yield from (
                self._by_name(self._guard(function, vars(function).get, name), at, name)
                for name in self._names.attributes & vars(function).keys()
            )
        elif not is_users and at.named:
            self._guard_mode(function)
            if isinstance(owner := getattr(function, "__self__", None), dict | list | set):  # such as a dict's get
                yield at._replace(value=owner, whole=True)
        # A library's function matters only for what it wraps.
        for name, cell in cells(function) if isinstance(function, types.FunctionType) and at.named else ():
            if is_users and with_symbols(cell_content(cell)):
                self.mathematics.append((functools.partial(setattr, cell, "cell_contents"), cell_content(cell)))
            if is_users or callable(cell_content(cell)):
                yield self._by_name(self._guard(cell, cell_content, cell), at._replace(path=""), name)._replace(
                    whole=name in self._names.whole or not is_users
                )

    def _guard_mode(self, function: Any) -> None:
        name, package = function.__name__, str(function.__module__).partition(".")[0]
        if function is os.getenv:
            self._guard_environment()
        elif package in ("torch", "numpy") and _GETTER.fullmatch(name) and not _IN_SIGNATURE.fullmatch(name):
            with contextlib.suppress(Exception):  # it takes arguments, so it asks about those
                if not hasattr(function(), "shape"):
                    self._guard_equal(function, function)

    def _guard_environment(self) -> None:
        keys = [key for key in self._names.constants if isinstance(key, str) and key.isidentifier()]
        self._guard_equal(os.environ, lambda: list(map(os.environ.get, keys)))

    def _of_library(self, at: _Reached) -> Iterator[_Reached]:
        module = at.value
        for name in sorted(self._names.attributes):
            if module.__name__.startswith("torch.backends"):  # its settings are properties
                value = getattr(module, name, None)
                if type(value) in (bool, int, str):
                    self._guard(module, functools.partial(getattr, module), name)
            else:
                value = vars(module).get(name)
            if value is os.environ or isinstance(
                value, types.ModuleType | types.FunctionType | types.BuiltinFunctionType
            ):
                yield _Reached(value, name, False)

    def _of_mapping(self, mapping: Mapping[Any, Any], at: _Reached) -> Iterator[_Reached]:
        if mapping is os.environ:
            return self._guard_environment()
        named = [key for key in self._names.constants if key in mapping]
        if at.whole or not isinstance(mapping, dict):
            self._guard_items(mapping, lambda: (*mapping, *mapping.values()))
        else:
            for key in self._names.constants:
                self._guard(mapping, mapping.get, key)
        for key in [key for key, item in mapping.items() if type(item) not in _PLAIN] if at.whole else named:
            surely = key in named or not named or callable(mapping[key])
            yield _Reached(mapping[key], f"{at.path}[{key!r}]", True, at.named and surely)

    def _of_module(self, at: _Reached) -> Iterator[_Reached]:
        """A module that may be called counts with all that is in it."""
        module, names = at.value, self._names
        parameters, buffers, children = compat.module_tensors(module)
        whole = at.whole or names.reflects or hasattr(type(module), "__getitem__")
        held = set()
        for holder in (parameters, buffers, children, vars(module)):
            for name, value in list(holder.items()):
                hidden = any(value is x for x in (parameters, buffers, children)) or name.startswith("_kgauge")
                if (
                    hidden
                    or not (whole or name in names.attributes)
                    or ("hook" in name and "forward" not in name and "backward" not in name)
                ):
                    continue
                held.add(name)
                if getattr(library_of(value), "name", "") == "torch" or is_stand_in(value):
                    self.tensors[id(holder), name] = holder, name
                    self._guard(holder, holder.__contains__, name)
                else:
                    surely = holder is children or name in names.attributes or "hook" in name or callable(value)
                    reached = self._by_name(self._guard(holder, holder.get, name), at, name, surely)
                    yield (
                        reached._replace(whole=True)
                        if at.whole or "hook" in name or name not in names.attributes
                        else reached
                    )
            if whole and holder is not vars(module):
                self._guard(holder, len, holder)
        yield from self._of_object(at, held | parameters.keys() | buffers.keys())

    def _of_object(self, at: _Reached, held: Iterable[str] = ()) -> Iterator[_Reached]:
        value, names = at.value, self._names
        package = str((value if isinstance(value, type) else type(value)).__module__).partition(".")[0]
        if package == "kgauge":
            yield at._replace(value=getattr(value, "__wrapped__", None), whole=True)
        if package in ("kgauge", "logging", "typing") or (isinstance(value, type) and _is_fixed_package(package)):
            return
        wanted = names.attributes | (_WHEN_CALLED if callable(value) and at.whole else set())
        wanted |= {
            name
            for name in _ALWAYS
            if not _is_fixed_package(getattr(getattr(type(value), name, None), "__module__", "types"))
        }
        guessed = {x for x in names.constants if isinstance(x, str) and x.isidentifier()} if names.reflects else set()
        if (
            at.whole
            and not held
            and (names.reflects or (_is_fixed_package(package) and not isinstance(value, types.ModuleType)))
        ):
            guessed |= {name for name in getattr(value, "__dict__", ()) if not name.startswith("__")}
        for name in sorted((wanted | guessed) - set(held)):
            kept = getattr(type(value), name, None)
            if isinstance(kept, property | functools.cached_property) and not isinstance(value, type):
                getter = kept.fget if isinstance(kept, property) else kept.func
                if name in wanted and isinstance(getter, types.FunctionType):
                    yield _Reached(types.MethodType(getter, value), f"{at.path}.{name}", True, at.named)
                if name not in getattr(value, "__dict__", ()):
                    continue
            read = functools.partial(_attribute, value)
            first = read(name)
            if first is UNASSIGNED and not (name in guessed and name in names.constants):
                continue
            if first is read(name) or is_number(first):
                self._guard(value, read, name)
            elif isinstance(first, types.MethodType) and not _is_fixed_package(getattr(first, "__module__", None)):
                self._guard(value, lambda name: getattr(_attribute(value, name), "__func__", None), name)
            elif not isinstance(first, types.MethodType):
                continue
            if name != "__init__" or isinstance(value, type):
                reached = self._by_name(first, at, name, name in wanted)
                yield reached._replace(whole=True) if name in _WHEN_CALLED else reached
        if "super" in names.globals and not isinstance(value, type):
            inherited = (vars(base).get(name) for base in type(value).__mro__ for name in wanted - {"__init__"})
            yield from (at._replace(value=x) for x in inherited if isinstance(x, types.FunctionType))


def _attribute(value: Any, name: str) -> Any:
    try:
        return getattr(value, name, UNASSIGNED)
    except Exception:  # an object may refuse a name in any way
        return UNASSIGNED


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _PLAIN and repr(a) == repr(b))


def _is_fixed(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and _is_fixed_package(value.__name__)


def _is_fixed_package(module: object) -> bool:
    return str(module).partition(".")[0] in _FIXED_PACKAGES
