"""Decides whether a candidate's result is right."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kgauge.errors import TuneError
from kgauge.runtime.arrays.libraries import library_of, view_of
from kgauge.runtime.arrays.nested import arrays_in, is_visible, leaves, mapped
from kgauge.verify.snapshots import SavedArray, clone, fill, fingerprint
from kgauge.verify.tolerances import Close
from kgauge.verify.workspace import POISON, Slot, Workspace, is_pooled

RunOnce = Callable[[], Any]
"""Runs a candidate on the workspace as it is, waits for it, and gives what it returned."""


class Outcome(NamedTuple):
    returned: Any
    written: dict[Slot, Any]


class CheckResult(NamedTuple):
    why: str | None = None  # None if the candidate is right
    arrays: tuple[str, ...] = ()  # the arguments that it leaves otherwise than expected


def _copied(value: Any) -> Any:
    return mapped(value, lambda leaf: clone(leaf) if is_visible(leaf) else leaf)


def comparable(value: Any) -> Any:
    """Without the objects that have no value to compare, such as a kernel's handle or a stream."""
    kinds = numbers.Number | np.generic | str | bytes
    kept = mapped(value, lambda leaf: leaf if is_visible(leaf) or isinstance(leaf, kinds) else None)
    return None if all(leaf is None for _, leaf in leaves(kept)) else kept


def overlap(first: Any, second: Any) -> bool:
    a, b = view_of(first), view_of(second)
    return a.device == b.device and a.byte_range()[0] < b.byte_range()[1] and b.byte_range()[0] < a.byte_range()[1]


class Checker:
    """A candidate stands in for the first one, and must write the same arrays.

    `reference` is a run, or None; `given` is a ready-made expected result, or None.
    """

    def __init__(self, workspace: Workspace, check: Any, reference: RunOnce | None = None, given: Any = None) -> None:
        self._space, self._reference, self._given = workspace, reference, given
        self.enabled = check is not False
        self._check = check if callable(check) else Close()
        self._close = check if isinstance(check, Close) else Close()
        self._expected: Outcome | None = None
        self._sees_writes = False

    @property
    def is_ready(self) -> bool:
        return self._expected is not None

    @property
    def sees_nothing(self) -> bool:
        expected = self._expected
        return self.enabled and expected is not None and expected.returned is None and not self._sees_writes

    def learn(self, run: RunOnce) -> str | None:
        """Find out from one candidate what is written, and what to expect. It says why, if that candidate is wrong."""
        space = self._space
        for slot in space.slots:
            slot.start = None
        declared = {slot: slot.scratch for slot in space.slots if slot.written}
        try:
            why = self._learn(run)
        except BaseException:
            self._expected = None
            raise
        if why:  # what a wrong candidate does says nothing about the others
            self._expected = None
            space.restore_all()
            for slot in space.slots:
                slot.written, slot.scratch = slot in declared, declared.get(slot, False)
        return why

    def examine(self, run: RunOnce) -> CheckResult:
        assert self._expected is not None
        self._space.reset()
        result = run()
        if not self.enabled:
            self._adopt(self._space.changed_inputs())
            return CheckResult()
        if self._own_arrays(result):
            # A library hands freed memory to the next array, with the last candidate's right answer still in it.
            self._start_over()
            self._poison_unless_shared(result, run())
            self._start_over()
            del result
            result = run()
        return self._judged(result, self._expected)

    def _start_over(self) -> None:
        """Between two runs of one candidate. One that has changed an input is wrong whatever it does next."""
        self._space.reset()

    def _judged(self, result: Any, expected: Outcome) -> CheckResult:
        why = self._difference(result, expected)
        differing = self._differing(expected.written) if why and isinstance(self._check, Close) else []
        if strays := [slot.name for slot in self._space.undo_strays()]:
            names = ", ".join(strays)
            why = f"it changes {names}, which the default does not; if that is working memory, name it in scratch="
        return CheckResult(why, (*differing, *strays))

    def _differing(self, written: dict[Slot, Any]) -> list[str]:
        return [s.name for s, copy in written.items() if not s.only_returned and not self._close(s.array, copy)]

    def _learn(self, run: RunOnce) -> str | None:
        space, has_reference = self._space, self._reference is not None or self._given is not None
        space.reset()
        result = run()
        self._adopt(space.changed_inputs())
        if not self.enabled:
            self._expected = Outcome(None, {})
            return None
        if self._own_arrays(result):
            self._adopt_reused(result, run)
        self._find_quiet_outputs(run, result)
        space.reset()
        first = self._record(run())
        del result
        stale = [slot for slot in space.outputs if not slot.has_changed()]
        starts = {slot: self._start_for(run, slot, first, slot in stale) for slot in space.outputs}
        for slot, start in starts.items():
            slot.start = start
        self._sees_writes = any(slot not in stale or start is not None for slot, start in starts.items())
        if has_reference:
            self._expected = self._ask_reference()
        elif any(start not in (None, POISON) for start in starts.values()):
            space.reset(poison=False)
            self._expected = self._record(run())
        else:
            self._expected = first
        why = self.examine(run).why
        if why and POISON in starts.values():
            for slot in (slot for slot in starts if slot.start == POISON):
                slot.start = None
            why = self.examine(run).why
        if why and not has_reference:
            self._does_not_repeat(why)
        return why if has_reference else None

    def _does_not_repeat(self, why: str) -> None:
        raise TuneError(
            f"The default does not give the same result twice ({why}), so nothing can be checked against it. "
            "Pass a looser check=kg.close(...), name working memory in scratch=, or pass check=False."
        )

    def _adopt(self, slots: list[Slot]) -> None:
        for slot in slots:
            slot.written = True
        for other in self._space.slots:  # an input that shares memory with an output changes along with it
            if other.saved and not other.written and any(overlap(other.array, slot.array) for slot in slots):
                other.written = other.scratch = True

    def _own_arrays(self, result: Any) -> list[Any]:
        """The arrays in a result that are not arguments."""
        arrays = filter(is_pooled, arrays_in(result))
        return [array for array in arrays if not any(overlap(array, slot.array) for slot in self._space.slots)]

    def _adopt_reused(self, result: Any, run: RunOnce) -> None:
        """A buffer that comes back from every call is an output like any argument."""
        self._space.reset()
        again = self._own_arrays(run())
        for array in self._own_arrays(result):
            if any(overlap(array, other) for other in again):
                slot = self._space.track("the returned buffer", array)
                slot.written, slot.only_returned, slot.saved = True, True, SavedArray(array)

    def _poison_unless_shared(self, first: Any, second: Any) -> None:
        these, those = self._own_arrays(first), self._own_arrays(second)
        for array, others in [(array, those) for array in these] + [(array, these) for array in those]:
            if not any(overlap(array, other) for other in others):
                fill(array, POISON)

    def _find_quiet_outputs(self, run: RunOnce, result: Any) -> None:
        """An output may already hold the answer, so that no write shows. Integers are a last resort: they may index."""
        quiet = [slot for slot in self._space.slots if self._space.discovers and not slot.written]
        if self._space.outputs or comparable(result) is not None:
            returned = [view_of(leaf)[:5] for leaf in arrays_in(result)]
            groups = [[slot for slot in quiet if slot.view[:5] in returned]]
        else:
            groups = [[slot for slot in quiet if (slot.view.dtype.kind == "f") == floats] for floats in (True, False)]
        for suspects in groups:
            if found := [slot for slot in suspects if self._overwrites(run, slot)]:
                return self._adopt(found)

    def _overwrites(self, run: RunOnce, slot: Slot) -> bool:
        self._space.reset()
        fill(slot.array, slot.harmless_byte)
        filled = fingerprint(slot.array)
        overwrites = attempt(run) is not RAISED and fingerprint(slot.array) != filled
        self._space.undo_strays()
        return overwrites

    def _start_for(self, run: RunOnce, slot: Slot, first: Outcome, stale: bool) -> int | None:
        """Poison is only for an array whose old values never matter, which two gentler runs must show first."""
        if slot.known_to_be_read:
            return None
        self._space.reset()
        run()
        answer = fingerprint(slot.array)
        self._space.reset(leave=[slot])
        if not self._repeats(run, first):
            return None
        self._space.reset(leave=[slot])
        fill(slot.array, slot.harmless_byte)
        filled = fingerprint(slot.array)
        if filled == answer and (stale or slot.view.dtype.kind != "f"):  # such as a counter that is set back to 0
            return None
        if self._repeats(run, first):
            return POISON
        # It is written in part, and holds the answer already. From other values, a missing write shows.
        return slot.harmless_byte if stale and self._given is None and fingerprint(slot.array) != filled else None

    def _repeats(self, run: RunOnce, first: Outcome) -> bool:
        result = attempt(run)
        same = result is not RAISED and self._close(comparable(result), comparable(first.returned))
        same = same and all(self._close(slot.array, copy) for slot, copy in first.written.items())
        return not self._space.undo_strays() and same

    def _record(self, result: Any) -> Outcome:
        return Outcome(_copied(self._returned(result)), {slot: clone(slot.array) for slot in self._space.outputs})

    def _returned(self, result: Any) -> Any:
        """A user's check sees the result as it is, unless that is only a launch's handle beside written arrays."""
        values = comparable(result)
        return values if isinstance(self._check, Close) or (values is None and self._space.outputs) else result

    def _ask_reference(self) -> Outcome:
        if self._reference is None:
            return Outcome(_copied(self._given), {})
        self._space.reset(poison=False)
        before = {slot: fingerprint(slot.array) for slot in self._space.outputs}
        try:
            result = self._reference()
        except Exception as error:
            raise TuneError(
                f"The reference raised {type(error).__name__}: {error}. It is called with the candidate's arguments."
            ) from error
        self._adopt(self._space.changed_inputs())
        returned, written = self._record(result)
        if returned is None:
            return Outcome(None, written)
        return Outcome(returned, {s: copy for s, copy in written.items() if fingerprint(s.array) != before.get(s)})

    def _difference(self, result: Any, expected: Outcome) -> str | None:
        returned, outputs = self._returned(result), self._space.outputs
        if expected.returned is None:
            if not expected.written:
                return None
            if isinstance(self._check, Close):
                return self._written_difference(expected)
            pairs = [(slot.array, copy) for slot, copy in expected.written.items()]
            return self._apply(*(pairs[0] if len(pairs) == 1 else zip(*pairs, strict=True)))
        if returned is None:  # the reference returns what the candidate writes
            if not outputs:
                return "it returns nothing, and writes nothing"
            if len(outputs) > 1 and library_of(expected.returned):
                names = ", ".join(slot.name for slot in outputs)
                return f"it writes {names}, but the reference gives one array; name the others in scratch="
            arrays = tuple(slot.array for slot in outputs)
            returned = arrays if isinstance(expected.returned, tuple | list) or len(arrays) > 1 else arrays[0]
            return self._apply(returned, expected.returned)
        why = self._apply(returned, expected.returned)
        shown = arrays_in(returned)
        rest = {s: copy for s, copy in expected.written.items() if not any(leaf is s.array for leaf in shown)}
        return why or self._written_difference(Outcome(None, rest))

    def _written_difference(self, expected: Outcome) -> str | None:
        pairs = [(slot, copy) for slot, copy in expected.written.items() if not slot.only_returned]
        found = ((slot, self._close.difference(slot.array, copy)) for slot, copy in pairs)
        return next((f"in {slot.name}, {why}" for slot, why in found if why), None)

    def _apply(self, result: Any, expected: Any) -> str | None:
        if isinstance(self._check, Close):
            return self._check.difference(result, expected)
        try:
            passed = self._check(result, expected)  # one that asserts gives None
            return None if passed is None or passed else "the check refuses its result"
        except AssertionError as error:
            return " ".join(str(error).split())[:300] or "the check refuses its result"


RAISED = object()


def attempt(run: RunOnce) -> Any:
    """A candidate may reject the unusual values of a probe, which only shows that it reads them."""
    try:
        return run()
    except Exception:
        return RAISED
