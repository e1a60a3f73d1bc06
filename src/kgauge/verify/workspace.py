"""The caller's arrays while candidates run on them: which are written, and how each starts a run."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from kgauge.errors import InputError
from kgauge.runtime.arrays.libraries import is_native, library_of, view_of
from kgauge.runtime.arrays.nested import arrays_by_name
from kgauge.runtime.arrays.view import is_jax
from kgauge.runtime.device import HOST
from kgauge.verify.random_state import RandomState
from kgauge.verify.snapshots import SavedArray, fill, fingerprint

POISON = 0xFF  # NaN in every float format, and −1 or the largest value in an integer
_ORDINARY_FLOAT = 0x3C  # a small positive number in every float format


class Slot:
    """One array."""

    def __init__(self, name: str, array: Any) -> None:
        self.name, self.array, self.view = name, array, view_of(array)
        self.original = fingerprint(array)
        self.saved: SavedArray | None = None
        self._may_move = self.view.device != HOST
        self.written = False
        self.scratch = False  # restored, and not checked
        self.known_to_be_read = False
        self.zeroed = False
        self.only_returned = False  # one candidate's own buffer, which others need not write
        self.start: int | None = None  # the byte that it is filled with before a run; None for the caller's values

    @property
    def harmless_byte(self) -> int:
        """A fill that a kernel which does read the array can take: ordinary floats, or index 0."""
        return _ORDINARY_FLOAT if self.view.dtype.kind == "f" else 0

    def has_changed(self) -> bool:
        return fingerprint(self.array) != self.original

    def restore(self) -> None:
        if self.saved:
            self.saved.restore()
            if self.written and self._may_move and not self.saved.on_device:  # it will be restored many more times
                self.saved, self._may_move = SavedArray(self.array), False


def is_mutable(array: Any) -> bool:
    view = view_of(array)
    return bool(view.size) and not view.readonly and not is_jax(array)


def is_pooled(array: Any) -> bool:
    """Whether the array's library may hand its memory to the next array."""
    return is_mutable(array) and is_native(array)


class Roles(NamedTuple):
    """What the caller says about the arrays. Each lists some, by name, by position or as themselves."""

    writes: Any = None  # None: find out
    scratch: Any = ()
    restore_value: Any = ()
    reset_to_zero: Any = ()


class Workspace:
    """`setup` runs before each run. It may reset state outside the arrays, or draw other inputs, which are undone."""

    def __init__(
        self, named: Mapping[str, Any], roles: Roles, setup: Callable[[], Any] | None = None, *, on_device: bool = False
    ) -> None:
        self._setup, self._random = setup, RandomState(named)
        self.slots: list[Slot] = []
        self.discovers = roles.writes is None
        for name, array in arrays_by_name(named).items():
            if is_mutable(array):
                self.track(name, array)
        for option, chosen in roles._asdict().items():
            for name, array in select_arrays(option, () if chosen is None else chosen, named).items():
                if view_of(array).readonly:
                    raise InputError(f"{option} names {name}, which is read-only. Pass an array that can be written.")
                slot = self.track(name, array)
                slot.written, slot.saved = True, slot.saved or SavedArray(array)
                slot.scratch |= option == "scratch"
                slot.zeroed |= option == "reset_to_zero"
                slot.known_to_be_read |= option != "writes"
        if self.discovers or setup:
            for slot in self.slots:  # by default in host memory, since read-only arguments may fill the device
                slot.saved = slot.saved or SavedArray(slot.array, on_device=on_device)

    def track(self, name: str, array: Any) -> Slot:
        place = view_of(array)[:5]
        if not (slot := next((slot for slot in self.slots if slot.view[:5] == place), None)):
            self.slots.append(slot := Slot(name, array))
        return slot

    @property
    def outputs(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.written and not slot.scratch]

    def changed_inputs(self) -> list[Slot]:
        """The arrays that were taken for read-only, and have changed."""
        return [slot for slot in self.slots if slot.saved and not slot.written and slot.has_changed()]

    def undo_strays(self) -> list[Slot]:
        for slot in (changed := self.changed_inputs()):
            slot.restore()
        return changed

    def reset(self, *, poison: bool = True, leave: Iterable[Slot] = ()) -> None:
        """Give each written array the values that a run starts with."""
        if self._setup:
            self._setup()
            self.undo_strays()
        self._random.restore()  # so that work which draws random numbers can be checked too
        due = [slot for slot in self.slots if slot.written and slot not in leave]
        fills = {s: 0 if s.zeroed else None if s.start == POISON and not poison else s.start for s in due}
        for slot in (slot for slot, byte in fills.items() if byte is None):
            slot.restore()
        for slot, byte in fills.items():
            if byte is not None:
                fill(slot.array, byte)

    def read_and_written(self) -> list[Slot]:
        """Those that must be reset before each sample."""
        return [slot for slot in self.slots if slot.written and slot.start != POISON]

    def restore_all(self) -> list[Slot]:
        """Leave the arrays as they were found. It gives those that changed and had not been saved."""
        self._random.restore()
        self.undo_strays()
        for slot in self.slots:
            if slot.written:
                slot.restore()
        return [slot for slot in self.slots if not slot.saved and slot.has_changed()]


def select_arrays(option: str, chosen: Any, named: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays that an option such as `writes` lists: by name, by position, or as themselves."""
    names, known, selected = list(named), arrays_by_name(named), {}
    for at, item in enumerate(chosen if isinstance(chosen, tuple | list | set | frozenset) else [chosen]):
        if library_of(item) is not None:
            selected[next((name for name, array in known.items() if array is item), f"{option}[{at}]")] = item
            continue
        name = names[item] if type(item) is int and -len(names) <= item < len(names) else item
        if not isinstance(name, str) or name not in named:
            raise InputError(f"{option} names {item!r}, which is not an argument. The call has: {', '.join(names)}.")
        found = arrays_by_name({name: named[name]})
        if not found and named[name] is not None:
            raise InputError(f"{option} names {name}, which holds no array. The arrays are: {', '.join(known)}.")
        selected |= found
    return selected
