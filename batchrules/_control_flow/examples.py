"""Runs one example alone: for its result, or to learn what the function does to its state."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from batchrules import _audit
from batchrules._control_flow.arguments import Arguments
from batchrules._control_flow.attempts import Abandoned
from batchrules._control_flow.draws import Draws
from batchrules._control_flow.state.dummies import Dummy, dummies_like
from batchrules._control_flow.state.keeper import Edits, Keeper, raise_unless_equal
from batchrules._core.attempt import Record, Verdict, mark_thread, recover_thread

_SPARE_OPS = 10_000  # that a dummy may take, beyond ten times those of a real example


class Examples:
    """`func` takes one row of each batched argument."""

    def __init__(
        self, func: Callable[[Any], Any], arguments: Arguments, draws: Draws, keeper: Keeper
    ) -> None:
        self._func, self._arguments, self._draws, self._keeper = func, arguments, draws, keeper
        self._has_checked_escapes = self._has_checked_branches = False

    def run(self, record: Record, tensors: Sequence[Tensor], copied: list[bool]) -> Any:
        """The caller ends the pass, once it has used the result."""
        record.set_arguments(tensors, copied)
        self._keeper.begin_pass(record)
        try:
            with record:
                result = self._func(tensors)
        except (Exception, Abandoned) as error:
            self._keeper.raise_if_stopped(record, _audit.users_line(error))
            raise
        self._keeper.raise_if_stopped(record)
        return result

    def check_state(self) -> None:
        """Runs the function a few more times, if what it has done so far leaves a doubt."""
        findings = self._keeper.findings
        if findings.has_escapes and not self._has_checked_escapes:
            self._has_checked_escapes = True
            # This raises if the function uses what it has left behind, and does not only log it.
            self._agreed_edits([Dummy([tensor.detach().clone() for tensor in self._first()])])
        if findings.may_follow_a_branch and not self._has_checked_branches:
            self._has_checked_branches = True
            self._keeper.confirm(self.edits_of_dummies())

    def edits_of_dummies(self, keeps_draws: bool = False) -> Edits:
        return self._agreed_edits(dummies_like(self._first()), keeps_draws)

    def _first(self) -> list[Tensor]:
        return [tensor.select(dim, 0) for _, tensor, dim in self._arguments.batched]

    def _agreed_edits(self, examples: Iterable[Dummy], keeps_draws: bool = False) -> Edits:
        """The edits that all the examples make, given the same draws. None are made yet.

        There are none if the function raises for each example.
        """
        is_same = self._draws.randomness == "same"
        draws = self._draws if is_same else Draws("same", self._arguments.leaves)

        def run_each() -> Edits:
            agreed = None
            with draws.following():
                for example in examples:
                    if (edits := self._edits_of(example, draws)) is not None:
                        raise_unless_equal(edits if agreed is None else agreed, edits)
                        agreed = edits
            (draws.finish if keeps_draws else draws.rewind)()
            return agreed or {}

        return draws.isolated(run_each)

    def _edits_of(self, example: Dummy, draws: Draws) -> Edits | None:
        """None if the function raises, or does not end."""
        record = Record(batch_size=1, contradicts=example.contradicts)
        record.most_ops = _SPARE_OPS + 10 * self._keeper.findings.most_ops
        draws.begin([])
        mark_thread()
        try:
            self.run(record, example.tensors, [True] * len(example.tensors))
        except Exception:
            if record.verdict == Verdict.ESCAPED:
                raise
            record.verdict = Verdict.FAILED
            recover_thread()
        if record.verdict:
            self._keeper.discard(record)
            return None
        if draws is not self._draws:
            draws.end()
        return self._keeper.edits_of(record)
