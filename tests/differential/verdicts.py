"""Judges a draw. It is "ok" only if an independent reference agrees, and "n/a" gives a reason."""

import contextlib
import re
from collections.abc import Callable, Sequence

import torch
from differential import excuses
from differential.compositions import Derivative, compose
from differential.draws import Draw
from torch import Tensor

from batchrules._core import listeners, registry
from batchrules._core.plumbing import Taken
from batchrules.testing import _views
from batchrules.testing._compare import difference, mismatches, replaces_derivative
from batchrules.testing._example import is_continuous
from batchrules.testing._outcomes import FAILURES, Result

# The batch goes among their channels or points, as on stock. A copy would undo the gain.
INTERLEAVES = re.compile(r"conv(_transpose)?\dd|batch_norm|group_norm|instance_norm|grid_sample")
STEPS = (1e-4, 3e-5)
Tensors = Sequence[Tensor]


def judge(drawn: Draw | None) -> Result:
    """The rules must be on."""
    if drawn is None:
        return Result("n/a", "the loop cannot run it")
    result = _unexcused(drawn)
    if result.outcome in FAILURES and (reason := excuses.reason(drawn, result)):
        return Result("n/a", reason)
    return result


def _unexcused(drawn: Draw) -> Result:
    before = [x.clone() for x in drawn.tensors]
    try:
        actual = drawn.run("transforms")
    except Exception as error:
        # We supply derivatives that stock lacks, and those must work in a batch too.
        if drawn.expected is None and _our_loop(drawn)[0] is None:
            return Result("n/a", "the loop cannot run it")
        return Result("error", f"{type(error).__name__}: {error}".partition("\n")[0])
    if difference(drawn.tensors, before):
        return Result("wrong", "it wrote to an argument that the loop leaves alone")
    result = _judge_values(drawn, actual)
    if result.outcome != "wrong" and (lost := _lost_views(drawn, actual)):
        return Result("wrong", _views.describe(lost))
    return result


def _judge_values(drawn: Draw, actual: Tensors) -> Result:
    result = Result("n/a", "there is no reference")
    if drawn.expected is not None:
        result = _against_stock(drawn, actual, drawn.expected)
        if result.outcome != "wrong" or not drawn.beyond_gradient:
            return result
    # Stock's derivative is missing, or may be at fault.
    with registry.disabled():
        estimate = _by_differences(drawn)
    if estimate and _shapes(estimate) == _shapes(actual):
        detail = difference(actual, estimate, 1e-3).replace("the loop", "finite differences")
        return Result("wrong" if detail else "ok", detail)
    ours, is_replaced = _our_loop(drawn)
    if ours is not None and (is_replaced or drawn.expected is None):
        # This checks the batching. A wrong formula would be as wrong in the loop.
        if detail := _difference(drawn, actual, ours):
            return Result("wrong", detail.replace("the loop", "the loop of our formula"))
        return Result("n/a", "there is no reference")
    return result


def _against_stock(drawn: Draw, actual: Tensors, expected: Tensors) -> Result:
    detail = _difference(drawn, actual, expected)
    if not detail:
        has_numbers = [x.to_dense().isfinite().any() for x in expected if x.numel()]
        if drawn.derivatives and has_numbers and not any(has_numbers):
            return Result("n/a", "the loop's derivative is all NaN or inf")
        return Result("ok")
    with registry.disabled(), contextlib.suppress(Exception):
        packed = _loop_of(drawn, Tensor.contiguous)  # stock's kernel may misread a strided tensor
        if not _difference(drawn, actual, packed):
            return Result("ok")
        if not _difference(drawn, _except_where_unstable(drawn, actual, packed), packed):
            return Result("n/a", "rounding decides the loop's result")
    return Result("wrong", detail)


def _except_where_unstable(drawn: Draw, actual: Tensors, expected: Tensors) -> Tensors:
    """`actual`, with the loop's own value in each element that rounding in the input changes."""

    def nudged(x: Tensor, by: int) -> Tensor:
        return x.contiguous() * (1 + by * torch.finfo(x.dtype).eps) if is_continuous(x) else x

    slack = _slack(drawn, expected)
    for by in (3, -3, 11, -11):
        moved = _loop_of(drawn, lambda x, by=by: nudged(x, by))
        if _shapes(actual) == _shapes(moved) == _shapes(expected):
            actual = [
                y.to(x.dtype).where(mismatches(other, y, slack), x)
                for x, y, other in zip(actual, expected, moved, strict=True)
            ]
    return actual


def _loop_of(drawn: Draw, change: Callable[[Tensor], Tensor]) -> Tensors:
    changed = lambda *xs: drawn.example(*map(change, xs))
    return compose(changed, drawn.layers, "loops")(*drawn.tensors)


def _our_loop(drawn: Draw) -> tuple[Tensors | None, bool]:
    """The loop with the rules on, unless it raises, and whether it uses a formula of ours."""
    ops: list[str] = []
    try:
        with listeners.ops(ops.append):
            return drawn.run("loops"), replaces_derivative(ops, ~Taken(0))
    except Exception:
        return None, False


def _difference(drawn: Draw, actual: Tensors, expected: Tensors) -> str:
    actual, expected = ([_dense_and_real(x) for x in each] for each in (actual, expected))
    if drawn.derivatives and _shapes(actual) == _shapes(expected):
        # Whether 0 * inf spoils a derivative depends on which zeros torch happens to skip.
        pairs = zip(actual, expected, strict=True)
        actual = [x.where(y.isfinite(), y.to(x.dtype)) for x, y in pairs]
    return difference(actual, expected, _slack(drawn, expected))


def _slack(drawn: Draw, expected: Tensors) -> float:
    numbers = filter(is_continuous, (*drawn.tensors, *expected))
    precision = max((torch.finfo(x.dtype).eps for x in numbers), default=0)
    return min(precision**0.5 * 4 ** len(drawn.derivatives), 0.1)


def _by_differences(drawn: Draw) -> Tensors | None:
    """None unless they agree for two steps, and stock's plain gradient agrees with them."""
    if any(is_continuous(x) and x.dtype.to_real() != torch.float64 for x in drawn.tensors):
        return None
    if not all(x.isfinite().all() for x in drawn.tensors):  # stock's gradient may even crash
        return None
    with contextlib.suppress(Exception):
        wrt = tuple(sorted({i for each in drawn.derivatives for i in each.wrt}))
        layers = [Derivative("grad", wrt, False), *drawn.levels]
        exact, slope = (
            compose(drawn.example, layers, way, STEPS[1], depth=1)(*drawn.tensors)
            for way in ("loops", "differences")
        )
        if difference(exact, slope, 1e-5):
            return None
        rough, fine = (drawn.run("differences", step) for step in STEPS)
        if all(x.isfinite().all() for x in fine) and not difference(rough, fine, 1e-4):
            return fine
    return None


def _lost_views(drawn: Draw, actual: Tensors) -> _views.Merges:
    """Where the batch is not one plain block of examples, only those that stock allows."""
    depth = len(drawn.levels)
    lost = drawn.views - _views.merges(actual, depth) if drawn.views else set()
    is_unusual = drawn.notes or any(any(x.in_dims) for x in drawn.levels)
    if lost and (is_unusual or INTERLEAVES.search(drawn.name)):
        with registry.disabled():
            try:
                return lost & _views.merges(drawn.run("transforms"), depth)
            except Exception:
                return set()
    return lost


def _shapes(tensors: Tensors) -> list[torch.Size]:
    return [x.shape for x in tensors]


def _dense_and_real(x: Tensor) -> Tensor:
    """A complex number with one infinite part is close to no other."""
    x = x.to_dense()
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
