"""Runs a function on a batch, in groups of examples that agree, and in a loop as a last resort."""

import contextlib
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from batchrules import _audit
from batchrules._control_flow.arguments import Arguments, Rows
from batchrules._control_flow.attempts import Attempt, BatchedFunc, Result, stop_if_abandoned
from batchrules._control_flow.budget import Budget, tiny_group
from batchrules._control_flow.draws import Draws, Tape, rows_of
from batchrules._control_flow.examples import Examples
from batchrules._control_flow.hints import Hints
from batchrules._control_flow.state.keeper import Keeper, Policy
from batchrules._core import autograd, transforms
from batchrules._core.attempt import Record, Verdict

# A rule that names an example has found bad input. Stock, in a loop, may not even notice it.
_BAD_INPUT = re.compile(r" of example [(\d]|randomness error mode")
_EXAMPLE = re.compile(r" of example (\d+)")
_MOST_ROWS_SHOWN = 20
_MOST_ROUNDED_APART = 3  # examples; what a loop rounds differently in so few is only rounding


class Sink(Protocol):
    """Takes the results as they come, in any order."""

    def add_group(self, rows: Rows, result: Result) -> None: ...

    def add_example(self, row: int, result: Any) -> None: ...


class _Group(NamedTuple):
    rows: Rows
    tape: Tape
    reason: str = ""  # why it is not part of a larger group
    line: str = ""


class Scheduler:
    """One call of `batchrules.vmap` or of a gradient function.

    `batched` is run under vmap, with the rebuilt arguments. `looped` gets one row of each batched
    argument.
    """

    def __init__(
        self,
        name: str,
        batched: BatchedFunc,
        looped: Callable[[Any], Any],
        arguments: Arguments,
        draws: Draws,
        hints: Hints,
        sink: Sink,
        keeper: Keeper,
    ) -> None:
        self._keeper, self._examples = keeper, Examples(looped, arguments, draws, keeper)
        self._name, self._batched, self._looped = name, batched, looped
        self._arguments, self._draws, self._sink = arguments, draws, sink
        # Checkpointing runs this call twice, and both must save the same tensors.
        self._hints = Hints(warned=hints.warned) if autograd.saved_tensors_are_hooked() else hints
        self._budget = Budget(arguments.size)
        self._edited: set[int] = set()
        self._to_loop: list[_Group] = []
        self._gave_up: _Group | None = None  # once set, all else is looped, for this one's reason
        self._last_stop = _Group([], [])
        self._must_loop = self._is_rounded = self._tries_gather = self._an_op_failed = False

    def run(self, chunk_size: int | None, why_only_a_loop: str = "") -> None:
        """The caller writes the edits of the arguments, once the call cannot start again."""
        size, keeper, first = self._arguments.size, self._keeper, 0
        keeper.has_own_rows = self._arguments.has_own_rows
        self._arguments.drop_edits()
        # The groups decide which draws an example gets, so an earlier call must not shape them.
        if chunk_size or self._draws.randomness == "different":
            self._hints.most_at_once = None
        if reason := why_only_a_loop or self._arguments.why_only_a_loop():
            self._give_up(reason, _audit.users_line())
        if keeper.policy is Policy.IN_ORDER and keeper.change:
            what, line = keeper.change
            self._give_up(f"each example changes {what}, which the next one finds", line)
        elif keeper.policy is Policy.AFTER_FIRST:
            self._loop([_Group([0], [])])
            first = 1
        elif keeper.policy is Policy.AFTER_DUMMY:
            keeper.keep(self._examples.edits_of_dummies(keeps_draws=True))
        step = chunk_size or max(size, 1)
        for start in range(first, max(size, 1), step):
            self._run_chunk(range(start, min(start + step, size)))
            self._examples.check_state()
        self._draws.finish()

    def _give_up(self, reason: str, line: str) -> None:
        if not self._arguments.size:
            raise self._empty_batch_error(reason)
        self._gave_up, self._must_loop = _Group([], [], reason, line), True

    def _run_chunk(self, rows: Rows) -> None:
        self._to_loop = []
        self._run_groups(_Group(rows, []))
        if self._keeper.is_private and not self._must_loop:
            self._batch_each_if_rounded()
        if not self._to_loop:
            return
        self._loop(self._to_loop)
        self._report_loops(len(rows))
        if self._budget.is_spent:
            self._gave_up = self._gave_up or self._to_loop[0]

    def _batch_each_if_rounded(self) -> None:
        """Runs as batches of one the examples that would loop only because of the others.

        In half precision a few ops round differently in a loop. One example that sent many others
        there could then move their sum by more than its own share.
        """
        chosen = [group for group in self._to_loop if not isinstance(group.reason, _Refusal)]
        singles = [_part(x, [place]) for x in reversed(chosen) for place in range(len(x.rows))]
        if len(singles) <= _MOST_ROUNDED_APART:
            return
        self._to_loop = [group for group in self._to_loop if isinstance(group.reason, _Refusal)]
        while singles:
            waiting = len(self._to_loop)
            self._try(singles.pop(), tiny=0)
            if not self._is_rounded or len(self._to_loop) > waiting:
                break
        self._to_loop += singles

    def _run_groups(self, whole: _Group) -> None:
        pending, tiny = [whole], tiny_group(len(whole.rows))
        while pending:
            group = pending.pop()
            if self._budget.is_spent:
                self._gave_up = self._gave_up or (group if group.reason else self._last_stop)
            if self._gave_up:
                reason = group if group.reason else self._gave_up
                self._to_loop.append(_Group(group.rows, group.tape, reason.reason, reason.line))
            elif len(group.rows) > (self._hints.most_at_once or len(group.rows)):
                pending += reversed(_in_parts(group, self._hints.most_at_once or 1))
            elif self._budget.needs_an_example and group.rows[2:]:
                self._loop([_part(group, [0])])
                pending.append(_part(group, list(range(1, len(group.rows)))))
            else:
                pending += self._try(group, tiny)

    def _try(self, group: _Group, tiny: int) -> list[_Group]:
        """Returns the groups that are still to try, with the largest last.

        Those of at most `tiny` examples are left for the loop.
        """
        while True:
            attempt = Attempt(group.rows, self._hints, self._draws)
            attempt.run(self._batched, self._arguments, self._edited, group.tape)
            self._is_rounded |= attempt.record.is_rounded
            self._keeper.raise_if_stopped(attempt.record, attempt.line)
            if attempt.result is None:
                self._keeper.discard(attempt.record)
            if attempt.verdict == Verdict.TOO_LARGE:
                self._draws.rewind()
                return [group]
            if not self._learn(attempt):
                break
            self._draws.rewind()
        if attempt.result is not None:
            self._accept(attempt, attempt.result)
            attempt.result = None
            (self._keeper.accept if attempt.size else self._keeper.discard)(attempt.record)
            return []
        self._raise_if_final(attempt)
        self._budget.abandoned(attempt.record)
        self._an_op_failed |= attempt.verdict == Verdict.FAILED
        line = attempt.line or _audit.users_line()
        if attempt.verdict != Verdict.SPLIT:
            kind = str if attempt.verdict == Verdict.FAILED else _Refusal
            self._last_stop = _Group(group.rows, self._draws.tape, kind(_why_not(attempt)), line)
            self._to_loop.append(self._last_stop)
            return []
        _audit.note_split(attempt.reason, line)
        reason = f"too few of them agree about {attempt.reason}"
        self._last_stop = _Group(group.rows, self._draws.tape, _Disagreement(reason), line)
        places: dict[Any, list[int]] = {}
        for place, answer in enumerate(attempt.answers):
            places.setdefault(answer, []).append(place)
        small = sorted(place for each in places.values() if len(each) <= tiny for place in each)
        if small:
            self._to_loop.append(_part(self._last_stop, small))
        large = sorted((each for each in places.values() if len(each) > tiny), key=len)
        return [_part(self._last_stop, each) for each in large]

    def _learn(self, attempt: Attempt) -> bool:
        """Whether the same group should run again, in a way that gets it further."""
        hints, verdict, record = self._hints, attempt.verdict, attempt.record
        if attempt.gather is not None and not attempt.gather.was_used and self._tries_gather:
            hints.gathers_indices = False
        self._tries_gather = False
        if verdict == Verdict.FRESH_WRITE and hints.batch_origin(record.text):
            return True
        if verdict == Verdict.ARGUMENT_WRITE and self._arguments.can_edit_a_copy(record.argument):
            # A second such argument makes it copy all, or each would cost one more run.
            numbers = range(len(self._arguments.batched)) if self._edited else [record.argument]
            self._edited.update(filter(self._arguments.can_edit_a_copy, numbers))
            return True
        if verdict == Verdict.ASSIGNS_DATA and not attempt.assigns_data:
            hints.assigns_data = True
            return True
        if verdict == Verdict.SPLIT and record.asked_for_index and hints.gathers_indices is None:
            hints.gathers_indices = self._tries_gather = True
            return True
        lost_draws = verdict and not attempt.follows_draws and self._draws.torch_has_drawn()
        if lost_draws or verdict == Verdict.GENERATOR:
            hints.follows_draws = True
            return True
        return False

    def _accept(self, attempt: Attempt, result: Result) -> None:
        self._budget.completed(attempt.record)
        if attempt.size > 1 and self._draws.others_have_drawn():
            self._hints.warn_once(
                "shared draws",
                f"{self._name}: the function draws from NumPy or Python's random module, and the "
                'examples of a batch share those draws despite randomness="different". Draw with '
                "torch, or draw beforehand and pass the values in with the batch.",
            )
        self._draws.end()
        self._sink.add_group(attempt.rows, result)

    def _raise_if_final(self, attempt: Attempt) -> None:
        """Any other error is left for the loop to meet again, if it is not vmap's own."""
        error, attempt.error = attempt.error, None
        rows = attempt.rows
        if error and transforms.is_traced():  # a loop would bake its examples' paths into the graph
            raise error
        if not rows:
            raise error or self._empty_batch_error(_why_not(attempt))
        if error and attempt.verdict == Verdict.FAILED and _BAD_INPUT.search(str(error)):
            if rows[-1] >= len(rows):
                error.add_note(f"{self._name}: {_which_example(str(error), rows)}")
            raise error

    def _empty_batch_error(self, reason: str) -> RuntimeError:
        return RuntimeError(
            f"{self._name}: the batch is empty, and only a loop could run the function, so the "
            f"shape of its result is unknown: {reason}."
        )

    def _loop(self, groups: list[_Group]) -> None:
        """In the batch's order, so that of several errors the one that a loop meets is raised."""
        rows = groups[0].rows if len(groups) == 1 else sorted(row for x in groups for row in x.rows)
        tapes = {row: (x.tape, place) for x in groups if x.tape for place, row in enumerate(x.rows)}
        draws = self._draws
        resets = draws.randomness == "same" or bool(tapes)
        follows = resets or draws.randomness == "error"
        with draws.following() if follows else contextlib.nullcontext():
            for row, example in zip(rows, self._arguments.of_examples(rows), strict=True):
                if resets:
                    tape, place = tapes.get(row, ([], 0))
                    draws.begin(tape and rows_of(tape, [place]))
                self._run_example(row, *example)
                if row == rows[0] and row + len(rows) == self._arguments.size:
                    self._keeper.leave_to_loop()
                if resets:
                    draws.end()
        stop_if_abandoned()

    def _run_example(self, row: int, tensors: Sequence[Tensor], copied: list[bool]) -> None:
        record = None
        try:
            if self._keeper.is_watching:
                record = Record(batch_size=1, draws_differ=self._draws.randomness == "different")
                result = self._examples.run(record, tensors, copied)
            else:
                result = self._looped(tensors)
        except (IndexError, RuntimeError) as error:
            if self._an_op_failed:  # an exception of the user's own is left as it is
                error.add_note(f"{self._name}: this was raised by example {row} of the batch.")
            raise
        self._sink.add_example(row, result)
        del result
        if record is not None:
            self._keeper.accept(record)
            if self._budget.needs_an_example:
                self._budget.looped(record)

    def _report_loops(self, size: int) -> None:
        """A few examples that agree with no others are part of splitting, and no last resort."""
        alone = [x for x in self._to_loop if isinstance(x.reason, _Disagreement)]
        count = sum(len(group.rows) for group in alone)
        excused = count < 3 or (2 * count < size and not self._gave_up)
        for group in self._to_loop:
            if excused and isinstance(group.reason, _Disagreement):
                continue
            if not _audit.note_loop(group.reason, group.line, len(group.rows)):
                self._hints.warn_once(
                    "loop",
                    f"{self._name} ran examples one at a time, which is right but slow, because "
                    f"of {group.line} ({group.reason.rstrip('.')}). batchrules.audit() lists "
                    "every such line.",
                )


class _Disagreement(str):
    """The reason for a group that a split has made."""


class _Refusal(str):
    """The reason for a group of which no example could run under vmap."""


def _part(group: _Group, places: list[int]) -> _Group:
    rows = [group.rows[place] for place in places]
    return _Group(rows, group.tape and rows_of(group.tape, places), group.reason, group.line)


def _in_parts(group: _Group, most: int) -> list[_Group]:
    size = len(group.rows)
    count = -(-size // most)
    bounds = [size * i // count for i in range(count + 1)]
    return [_part(group, list(range(*pair))) for pair in itertools.pairwise(bounds)]


def _which_example(message: str, rows: Rows) -> str:
    """A rule's message counts the examples of the group that it was given."""
    shown = ", ".join(map(str, rows[:_MOST_ROWS_SHOWN])) + ", ..." * (len(rows) > _MOST_ROWS_SHOWN)
    note = f"this counts within a group, which holds the batch's examples {shown}"
    if (found := _EXAMPLE.search(message)) and int(found[1]) < len(rows):
        return f"{note}; so it is example {rows[int(found[1])]} of the batch."
    return note + "."


def _why_not(attempt: Attempt) -> str:
    if attempt.verdict == Verdict.ARGUMENT_WRITE:
        return "an argument that shares memory is edited in place"
    if attempt.verdict == Verdict.EDIT:
        return "a tensor that the examples share is edited in place"
    if attempt.verdict == Verdict.FRESH_WRITE:
        return f"examples write into the one result of {attempt.reason.split()[0]}"
    return attempt.reason
