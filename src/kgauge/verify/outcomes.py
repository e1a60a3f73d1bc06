"""The checker as `compare` uses it: entries may reach one outcome in different ways, such as in place and not."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from kgauge.runtime.arrays.nested import arrays_in
from kgauge.verify.checker import RAISED, Checker, CheckResult, Outcome, RunOnce, attempt, comparable, overlap
from kgauge.verify.snapshots import fill, fingerprint, scramble, shrink
from kgauge.verify.tolerances import Close
from kgauge.verify.workspace import POISON, Slot, Workspace

Change = Callable[[Any], None]


class OutcomeChecker(Checker):
    """An outcome is what an entry returns or, if that is no value, the arrays that it writes.

    With `in_step`, the number of runs does not depend on what they show, as ranks that run collectives need.
    Nothing is poisoned then, since it takes runs to find out what may be.
    """

    def __init__(self, workspace: Workspace, check: Any, baseline: RunOnce, *, in_step: bool = False) -> None:
        super().__init__(workspace, check)
        self._baseline, self._in_step = baseline, in_step
        self._stale: list[Slot] = []
        self._erratic: tuple[str, ...] = ()  # working memory, which the baseline itself does not leave alike
        self.repeats = True  # whether the baseline gives the same result twice

    def examine(self, run: RunOnce) -> CheckResult:
        """A right entry's `arrays` are those that it leaves otherwise than the baseline does."""
        assert self._expected is not None
        if self._in_step:
            self._space.reset()
            return self._judged(run(), self._expected)
        found = super().examine(run)
        if spare := [slot for slot in self._stale if self._baseline_ignores(slot)]:
            self._space.reset()
            for slot in spare:
                fill(slot.array, POISON)
            return found._replace(why=self._judged(run(), self._expected).why)
        return found

    def ignored_inputs(self, run: RunOnce) -> str | None:
        """How the entry fails to follow the baseline when the inputs change; None if it follows."""
        assert self._expected is not None
        change, expected = self._variation
        if expected is None and not self._in_step:
            return None
        try:
            result, got = self._run_after(change, run)
            if expected is None or result is RAISED or not (why := self._mismatch(got, expected)):
                return None
            if not self._mismatch(got, self._expected):
                return "it gave its old result again"
            return why if change is shrink else None  # scrambled values may be outside the entry's domain
        finally:
            self._space.undo_strays()

    def _learn(self, run: RunOnce) -> str | None:
        if self._in_step:
            self._space.reset()
            result = run()
            self._adopt(self._space.changed_inputs())
            self._expected, self._sees_writes = self._record(result), bool(self._space.outputs)
        else:
            super()._learn(run)
        why, self._erratic = self.examine(run)
        self.repeats &= not why
        return None

    def _start_over(self) -> None:
        self._space.undo_strays()
        self._space.reset()

    def _does_not_repeat(self, why: str) -> None:
        self.repeats = False

    def _judged(self, result: Any, expected: Outcome) -> CheckResult:
        got = self._outcome(result, self._space.changed_inputs())
        why = self._mismatch(got, expected)

        def in_outcome(slot: Slot) -> bool:
            return any(overlap(array, slot.array) for array in arrays_in(got))

        # A user's check has passed the outcome, and may be looser than the default one.
        rest = {s: copy for s, copy in expected.written.items() if isinstance(self._check, Close) or not in_outcome(s)}
        differing = [] if why else self._differing(rest) + [slot.name for slot in self._space.changed_inputs()]
        self._space.undo_strays()
        # An output that the baseline does not use is not poisoned, and may have held the answer all along.
        unused = [slot for slot in self._space.slots if not why and not slot.written and in_outcome(slot)]
        self._stale = unused if unused and not self._mismatch(got, expected) else []
        return CheckResult(why, tuple(name for name in differing if name not in self._erratic))

    def _outcome(self, result: Any, changed: Sequence[Slot]) -> Any:
        returned = None if comparable(result) is None else self._returned(result)
        return _value(returned, [slot.array for slot in self._space.outputs or changed])

    def _mismatch(self, got: Any, expected: Outcome) -> str | None:
        if got is None:
            return None if self.sees_nothing else "it returns no value and changes no array"
        return self._apply(got, _value(expected.returned, list(expected.written.values())))

    def _baseline_ignores(self, slot: Slot) -> bool:
        assert self._expected is not None
        self._space.reset()
        fill(slot.array, slot.harmless_byte)
        result = attempt(self._baseline)
        same = result is not RAISED and not self._mismatch(self._outcome(result, ()), self._expected)
        return bool(self._space.undo_strays()) and same

    @functools.cached_property
    def _variation(self) -> tuple[Change, Outcome | None]:
        """A change of the inputs that shows in the baseline's outcome, and that outcome."""
        assert self._expected is not None
        for change in [shrink] if self._in_step else [shrink, scramble]:
            result, got = self._run_after(change, self._baseline)
            moved, outcome = result is not RAISED and self._mismatch(got, self._expected), self._record(result)
            self._space.undo_strays()
            result, got = self._run_after(change, self._baseline)  # a user's check may not go by the baseline at all
            repeats = result is not RAISED and not self._mismatch(got, outcome)
            self._space.undo_strays()
            if moved and repeats:
                return change, outcome
        return shrink, None

    def _run_after(self, change: Change, run: RunOnce) -> tuple[Any, Any]:
        """What the run returns on changed inputs, and its outcome."""
        self._space.reset()
        inputs = [slot for slot in self._space.slots if slot.start is None and not slot.only_returned]
        for slot in inputs:
            change(slot.array)
        before = list(map(fingerprint, (slot.array for slot in inputs)))
        result = attempt(run)
        changed = [slot for slot, was in zip(inputs, before, strict=True) if fingerprint(slot.array) != was]
        return result, self._outcome(result, changed)


def _value(returned: Any, written: list[Any]) -> Any:
    return returned if returned is not None or not written else written[0] if len(written) == 1 else (*written,)
