"""Runs the function on made-up examples, which show whether an edit depends on the example.

Once Python has read one of an example's values, any later edit may follow from it, and no op shows
that. An edit that all the dummies make as well reveals nothing.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from batchrules._control_flow.arguments import Arguments
from batchrules._control_flow.draws import Draws
from batchrules._control_flow.passes import LoopedFunc, run_alone
from batchrules._control_flow.state.edits import Edits, require_equal
from batchrules._control_flow.state.keeper import Keeper
from batchrules._core.watch import Record, Verdict, mark_thread, recover_thread

# A dummy has a scale for its floats and a value for its integers, of which 0 and 1 are most often
# valid. If it contradicts, which the third item says, each `if` on its values takes the other side.
_DUMMIES = (0.0, 0, False), (1.0, 1, False), (1.0, 1, True)
_LARGE_DUMMIES = (1e3, 1, False), (-1e3, 0, False)
_SPARE_OPS = 10_000  # A dummy may run this many ops more than ten real examples do.


class Dummies:
    """Makes the extra passes with which a call checks what its function does to state."""

    def __init__(self, func: LoopedFunc, arguments: Arguments, keeper: Keeper) -> None:
        self._func, self._arguments, self._keeper = func, arguments, keeper
        self._has_checked_escapes = self._has_checked_branches = False

    def check_findings(self) -> None:
        """Runs the function again if the passes so far leave a doubt, once for each doubt."""
        findings = self._keeper.findings
        if findings.has_escapes and not self._has_checked_escapes:
            self._has_checked_escapes = True
            # This raises if the function uses what it has left behind, and does not only log it.
            self._common_edits([([x.detach().clone() for x in self._first()], False)])
        if findings.may_follow_a_branch and not self._has_checked_branches:
            self._has_checked_branches = True
            self._keeper.agree(self.edits())

    def edits(self, keeps_draws: bool = False) -> Edits:
        """Returns the edits that every dummy makes, and raises `Changed` if they differ."""
        first = [tensor.detach() for tensor in self._first()]
        has_floats = any(x.is_floating_point() or x.is_complex() for x in first)
        dummies = (
            ([_filled(tensor, scale, integer) for tensor in first], contradicts)
            for scale, integer, contradicts in _DUMMIES + _LARGE_DUMMIES * has_floats
        )
        return self._common_edits(dummies, keeps_draws)

    def _first(self) -> list[Tensor]:
        return [tensor.select(dim, 0) for _, tensor, dim in self._arguments.batched]

    def _common_edits(
        self, examples: Iterable[tuple[list[Tensor], bool]], keeps_draws: bool = False
    ) -> Edits:
        """Runs all the examples with the same draws, and ignores those that fail."""
        draws = self._keeper.draws
        if draws.randomness != "same":
            draws = Draws("same", self._arguments.leaves)

        def run_each() -> Edits:
            agreed = None
            for example in examples:
                draws.begin([])
                with draws.following():
                    edits = self._edits_of(*example)
                if edits is not None:
                    require_equal(edits if agreed is None else agreed, edits)
                    agreed = edits
                    if keeps_draws:
                        draws.end()
            (draws.finish if keeps_draws else draws.rewind)()
            return agreed or {}

        return draws.isolated(run_each)

    def _edits_of(self, tensors: list[Tensor], contradicts: bool) -> Edits | None:
        """Returns None if the function raises, or does not end."""
        keeper, record = self._keeper, Record(batch_size=1, contradicts=contradicts)
        record.most_ops = _SPARE_OPS + 10 * keeper.findings.most_ops
        mark_thread()
        try:
            run_alone(self._func, keeper, record, tensors, [True] * len(tensors))
        except Exception:
            if record.verdict == Verdict.ESCAPED:
                raise
            record.verdict = Verdict.FAILED
            recover_thread()
        if record.verdict:
            keeper.discard(record)
            return None
        return keeper.edits_of()


def _filled(like: Tensor, scale: float, integer: int) -> Tensor:
    if like.layout != torch.strided or like.is_nested:
        return like * scale
    if like.is_floating_point() or like.is_complex():
        ramp = torch.linspace(scale / 2, scale, like.numel(), device=like.device)
        return torch.empty_like(like).copy_(ramp.view(like.shape))
    if like.is_cpu or not like.numel():
        return torch.full_like(like, integer)
    # On a GPU an index that is out of range would end the process's use of the device.
    return torch.empty_like(like).copy_(like.amax().long().clamp(0, integer))
