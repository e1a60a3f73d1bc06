"""What a Python function reads from outside itself, going by its bytecode."""

import dis
import functools
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

UNASSIGNED = object()


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions, lambdas and classes inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_codes(constant)


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> list[tuple[str, Any]]:
    return [(step.opname, step.argval) for inner in nested_codes(code) for step in dis.get_instructions(inner)]


def operands(code: CodeType, *operations: str) -> list[Any]:
    """Those of all instructions with these names, such as "LOAD_GLOBAL", in order."""
    return [operand for operation, operand in _instructions(code) if operation in operations]


def uses(code: CodeType) -> Iterator[tuple[str, list[tuple[str, Any]]]]:
    """Each variable or attribute that is loaded, with the two instructions that follow."""
    steps = [step for step in _instructions(code) if step[0] not in ("PUSH_NULL", "EXTENDED_ARG", "NOT_TAKEN")]
    for at, (operation, operand) in enumerate(steps):
        if "LOAD" in operation and operation != "LOAD_CONST":
            *others, last = operand if isinstance(operand, tuple) else (operand,)  # one may load two locals
            yield from ((name, []) for name in others)
            yield last, steps[at + 1 : at + 3]


def cells(function: FunctionType) -> Iterator[tuple[str, CellType]]:
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


def cell_content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNASSIGNED
