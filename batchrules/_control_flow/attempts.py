"""One attempt to run a group of examples in a single batched call."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from torch import Tensor
from torch.utils import _pytree as pytree

from batchrules import _audit
from batchrules._control_flow.agreement import splitters
from batchrules._control_flow.arguments import Arguments, Rows, has_own_functions
from batchrules._control_flow.draws import Draws, Tape
from batchrules._control_flow.hints import Hints
from batchrules._control_flow.indices import GatherIndices
from batchrules._control_flow.ragged import Ragged
from batchrules._control_flow.state.assignments import AssignData
from batchrules._control_flow.state.keeper import running
from batchrules._core import autograd, interrupts, mapping, transforms
from batchrules._core.attempt import Record, StopRecomputation, Verdict, mark_thread, recover_thread
from batchrules._core.plumbing import Batched

_NOTHING = contextlib.nullcontext()


class Abandoned(BaseException):
    """Unwinds a call that will run again. `except Exception` lets it pass."""


class Result(NamedTuple):
    """What a group returned. Each tensor among the leaves is a `Batched`."""

    leaves: list[Any]
    structure: pytree.TreeSpec


class Attempt:
    """Runs once. It ends with a `result`, or with a `verdict` and the `reason` for it.

    The verdict is kept here and not in an exception, which the user's code could catch.
    """

    def __init__(self, rows: Rows, hints: Hints, draws: Draws) -> None:
        self.rows, self.size = rows, len(rows)
        self.result: Result | None = None
        self.error: Exception | None = None  # if one ended the call
        self.answers: list[Any] = []  # after a split: one for each example, equal if they agree
        self.line = ""  # of the user's code, where it stopped
        self.follows_draws = draws.randomness != "error" and (
            hints.follows_draws or draws.are_followed()
        )
        self.gather = GatherIndices() if hints.gathers_indices else None
        self.assigns_data = hints.assigns_data
        self.record = Record(
            batch_size=self.size,
            draws_differ=draws.randomness == "different",
            stop_at_generator=draws.randomness != "error" and not self.follows_draws,
            batched_origins=hints.batched_origins,
        )
        self._hints, self._draws = hints, draws
        self._reason = ""

    @property
    def verdict(self) -> int:
        return int(self.record.verdict)

    @property
    def reason(self) -> str:
        return self._reason or self.record.text.decode(errors="ignore").partition("\n")[0]

    def split(self, question: str, answers: Tensor) -> NoReturn:
        if self._judge(Verdict.SPLIT, question):
            with transforms.outside_transforms():
                self.answers = list(map(tuple, answers.tolist()))
        raise Abandoned

    def refuse(self, reason: str) -> NoReturn:
        self._judge(Verdict.REFUSED, reason)
        raise Abandoned

    def limit(self, examples: int | None) -> None:
        """From now on the function runs on at most so many at once."""
        self._hints.most_at_once = examples
        if examples and self.size > examples:
            self._judge(Verdict.TOO_LARGE, "")
            raise Abandoned

    def _judge(self, verdict: Verdict, reason: str) -> bool:
        """The first verdict stands."""
        if self.record.verdict:
            return False
        self.record.verdict, self._reason, self.line = verdict, reason, _audit.users_line()
        return True

    def run(self, func: "BatchedFunc", arguments: Arguments, edited: set[int], tape: Tape) -> None:
        """`edited` numbers the batched arguments that the function may write to."""
        tensors = arguments.of_group(self.rows)
        copied = [number in edited for number in range(len(tensors))]
        for number in edited:
            tensors[number] = tensors[number].clone()
        mark_thread()
        with mapping.new_level(self.size, self._draws.randomness) as level:
            self.record.level = level
            self._draws.begin(tape, level)
            batched = [
                mapping.add_batch_dim(tensor, dim, level)
                for tensor, (_, _, dim) in zip(tensors, arguments.batched, strict=True)
            ]
            self.record.set_arguments(batched, copied)
            running.keepers[-1].begin_pass(self.record)
            self._call(func, arguments.with_batched(batched), level)
        if self.record.verdict:
            recover_thread()  # the function may have been about to switch a mode back
        stop_if_abandoned()
        if self.record.verdict:
            self.result = None
            return
        for number in self.record.edited_copies() if self.size else ():
            arguments.put_back(number, self.rows, tensors[number])

    def _call(self, func: "BatchedFunc", args: Any, level: int) -> None:
        # Inside a custom Function's own vmap rule, a level's number may be in use twice.
        outer, handled = splitters.by_level, sys.exception()
        try:
            splitters.by_level = {**outer, level: self}
            with (
                self.record,
                autograd.refusing_checkpoints(),
                self._draws.following() if self.follows_draws else _NOTHING,
                self.gather or _NOTHING,
                AssignData(level, self.refuse) if self.assigns_data else _NOTHING,
            ):
                leaves, structure = mapping.flatten_result(func(self, args))
                self.result = Result([self.unwrap(leaf) for leaf in leaves], structure)
        except Abandoned:
            pass
        except StopRecomputation:
            raise
        except Exception as error:
            _raise_hidden_interrupt(error, handled)
            if self.record.verdict in (Verdict.NONE, Verdict.FAILED):
                self._keep(error)
            self.line = self.line or _audit.users_line(error)
            interrupts.free_frames(error)  # they also hold wrappers
        finally:
            splitters.by_level = outer

    def _keep(self, error: Exception) -> None:
        self.error = error
        self._reason = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        self.record.verdict = self.record.verdict or Verdict.REFUSED

    def unwrap(self, leaf: Any) -> Any:
        """Takes a tensor out of this vmap, as a `Batched`. Any other value stays as it is."""
        if not isinstance(leaf, Tensor):
            return leaf
        if isinstance(leaf, Ragged):
            leaf = leaf.unpadded()
        elif has_own_functions(leaf) and not running.keepers[-1].differentiates:
            self.refuse(f"the result is a {type(leaf).__name__}, and vmap would drop its class")
        return Batched(*mapping.remove_batch_dim(leaf, self.record.level), self.size)


# Runs under vmap, and takes the attempt that runs it and the rebuilt arguments.
BatchedFunc = Callable[[Attempt, Any], Any]


def _raise_hidden_interrupt(error: BaseException | None, handled: BaseException | None) -> None:
    """A transform whose inner one was interrupted raises an error of its own as it exits.

    `handled` is the exception that the caller is handling, if any.
    """
    while error is not None and error is not handled:
        if isinstance(error, KeyboardInterrupt):
            raise error
        error = error.__context__


def stop_if_abandoned() -> None:
    """Inside another call's pass: do no more work once that one has a verdict."""
    if any(outer.record and outer.record.verdict for outer in running.keepers[:-1]):
        raise Abandoned
