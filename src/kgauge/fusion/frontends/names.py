"""What the code of a function, and of those that it calls, may do with the names in it."""

import functools
import types
from typing import Any, NamedTuple

from kgauge.bytecode import nested_codes, operands, uses

_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANT = ("LOAD_CONST", "LOAD_SMALL_INT")
_OF_A_WHOLE_DICT = ("get", "items", "values", "keys", "copy", "__dict__")


class Names(NamedTuple):
    globals: frozenset[str] = frozenset()
    attributes: frozenset[str] = frozenset()
    constants: frozenset[Any] = frozenset()
    whole: frozenset[str] = frozenset()  # those that are used for more than a named attribute or a constant key
    compared: frozenset[str] = frozenset()  # those that stand on the right of `is` or `==`

    def __or__(self, other: "Names") -> "Names":
        return Names(*(a | b for a, b in zip(self, other, strict=True)))

    @property
    def reflects(self) -> bool:
        """Whether it may read attributes that it does not name."""
        return not self.globals.isdisjoint(("getattr", "hasattr", "vars")) or not self.attributes.isdisjoint(
            ("__dict__", "attrgetter")
        )


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> Names:
    constants = (x for inner in nested_codes(code) for x in inner.co_consts if isinstance(x, str | int))
    used = [(name, following) for name, following in uses(code) if isinstance(name, str)]
    return Names(
        frozenset(operands(code, "LOAD_GLOBAL", "LOAD_NAME")),
        frozenset(operands(code, *_ATTRIBUTE, "LOAD_SUPER_ATTR", "IMPORT_FROM")),
        frozenset((*constants, *operands(code, "LOAD_SMALL_INT"))),
        frozenset(name for name, following in used if not _takes_a_part(following)),
        frozenset(name for name, following in used if following and following[0][0] in ("IS_OP", "COMPARE_OP")),
    )


def _takes_a_part(following: list[tuple[str, Any]]) -> bool:
    match following:
        case [(first, "get"), (second, str() | int())] if first in _ATTRIBUTE and second in _CONSTANT:
            return True
        case [(first, name), _] if first in _ATTRIBUTE:
            return name not in _OF_A_WHOLE_DICT
        case [(first, str() | int()), ("BINARY_SUBSCR", _)] if first in _CONSTANT:
            return True
    return False
