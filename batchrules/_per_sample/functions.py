"""`per_sample_grad` and `clipped_grad`."""

import contextlib
import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from batchrules._control_flow.arguments import Arguments, Rows
from batchrules._control_flow.attempts import Result
from batchrules._control_flow.draws import Draws
from batchrules._control_flow.groups import Call, Sink
from batchrules._control_flow.hints import hints_for
from batchrules._control_flow.results import Stack
from batchrules._control_flow.vmap import check_chunk_size
from batchrules._core import hooks, mapping, transforms
from batchrules._core.plumbing import Batched
from batchrules._per_sample import advice
from batchrules._per_sample.clipping import clip_and_sum, norm_dtype
from batchrules._per_sample.gradient import Gradient, Outcome
from batchrules._per_sample.inputs import Params, describe, flatten_batch, flatten_params

Randomness = Literal["error", "different", "same"]


class ClippedGrad(NamedTuple):
    """What `clipped_grad` returns."""

    grads: Any  # the sum of the clipped gradients, shaped like params
    norms: Tensor  # (examples,), before clipping; inf or NaN for an example that was left out
    losses: Tensor  # (examples,)


def per_sample_grad(
    loss_fn: Callable[..., Any],
    chunk_size: int | None = None,
    *,
    randomness: Randomness = "error",
    progress: bool = False,
    has_aux: bool = False,
) -> Callable[..., Any]:
    """Make a function of `(params, *batch)` that returns each example's gradient.

    The result is what a loop of ordinary backward passes gives, for any model: the batch is split
    as by `batchrules.vmap`. Autograd records no graph for it, which saves time and memory.

    Args:
        loss_fn: Takes `(params, *example)` and returns a scalar. `params` is a tensor or a pytree
            of tensors. So is each part of the batch, with the examples in dim 0; any mapping will
            do there, such as a tokenizer's result.
        chunk_size: How many examples to run at once; all of them by default.
        randomness: As for `vmap`. "same" holds across chunks.
        progress: Show a progress bar on stderr.
        has_aux: `loss_fn` returns `(loss, aux)`, where `aux` is a pytree of tensors, and the result
            is `(grads, aux)` with each tensor of `aux` stacked. An empty batch has None for `aux`.

    Returns:
        A function that takes `params` and a batch of `(B, ...)` tensors. Its result has the
        structure of `params`, with a `(B, *)` gradient for each parameter of shape `(*)`.
    """
    job = _Job("per_sample_grad", loss_fn, chunk_size, randomness, progress, has_aux)

    def gradients(params: Any, *batch: Any) -> Any:
        weights, examples = flatten_params(job.name, params), flatten_batch(job.name, batch)
        if examples.size == 0:
            return job.with_aux(weights.like([x.new_zeros(0, *x.shape) for x in weights.leaves]))
        stack = _Stacked(job.name, examples.size, has_aux, keep_layout=chunk_size is None)
        job.run(weights, examples, stack)
        aux = stack.aux.result() if has_aux else None
        return job.with_aux(weights.like(stack.grads.result()), aux)

    return hooks.never_compiled(gradients)


def clipped_grad(
    loss_fn: Callable[..., Any],
    max_norm: float,
    chunk_size: int | None = None,
    *,
    randomness: Randomness = "error",
    progress: bool = False,
    has_aux: bool = False,
) -> Callable[..., Any]:
    """Make a function of `(params, *batch)` that returns `(grads, norms, losses)`.

    `grads` is the sum of the examples' gradients, each first scaled down to an L2 norm of at most
    `max_norm` over all of `params`; `math.inf` clips nothing. A gradient that is not finite adds
    nothing, and its entry in `norms` is inf or NaN. An empty batch gives zeros. Only one chunk of
    gradients is in memory at a time.

    The other arguments are those of `per_sample_grad`. With `has_aux=True` the result is
    `((grads, norms, losses), aux)`.

    Returns:
        A function that takes `params` and a batch of `(B, ...)` tensors, and returns a named tuple.
        `grads` has the structure and shapes of `params`. `norms`, from before clipping, and
        `losses` are `(B,)`.
    """
    job = _Job("clipped_grad", loss_fn, chunk_size, randomness, progress, has_aux)
    if isinstance(max_norm, bool) or not isinstance(max_norm, numbers.Real):
        raise TypeError(f"clipped_grad: max_norm must be a number, but is {describe(max_norm)}.")
    if not max_norm > 0:
        raise ValueError(f"clipped_grad: max_norm must be positive, but is {max_norm}.")

    def clipped(params: Any, *batch: Any) -> Any:
        weights, examples = flatten_params(job.name, params), flatten_batch(job.name, batch)
        if examples.size == 0:
            empty = weights.leaves[0].new_zeros(0, dtype=norm_dtype(weights.leaves))
            zeros = pytree.tree_map(torch.zeros_like, params)
            return job.with_aux(ClippedGrad(zeros, empty, empty.clone()))
        total = _ClippedSum(job.name, examples.size, float(max_norm))
        job.run(weights, examples, total)
        grads = [_laid_out_as(*pair) for pair in zip(weights.leaves, total.sums, strict=True)]
        norms, losses, aux = total.rest.result()
        return job.with_aux(ClippedGrad(weights.like(grads), norms, losses), aux)

    return hooks.never_compiled(clipped)


@dataclass(frozen=True)
class _Job:
    """What the two functions share: the checks of their options, and the walk over a batch."""

    name: str
    loss_fn: Callable[..., Any]
    chunk_size: int | None
    randomness: Randomness
    progress: bool
    has_aux: bool

    def __post_init__(self) -> None:
        name = self.name
        if not callable(self.loss_fn):
            raise TypeError(f"{name}: loss_fn must be callable, but is {describe(self.loss_fn)}.")
        check_chunk_size(name, self.chunk_size)
        if self.randomness not in get_args(Randomness):
            raise ValueError(
                f"{name}: randomness must be one of {get_args(Randomness)}, "
                f"but is {self.randomness!r}."
            )

    def with_aux(self, result: Any, aux: Any = None) -> Any:
        return (result, aux) if self.has_aux else result

    def run(self, params: Params, examples: Arguments, sink: Sink) -> None:
        """Hands `sink` an `Outcome` for each group or example, and frees it before the next."""
        hints = hints_for(self.loss_fn, self.name)
        advice.check_params(self.name, params, hints)
        gradient = Gradient(self.name, self.loss_fn, self.has_aux, params, examples.leaves)
        draws = Draws(self.randomness, params.leaves + examples.leaves)
        # An enclosing grad or jvp would take a result with no graph for a constant.
        with (
            contextlib.nullcontext() if transforms.is_differentiated() else torch.no_grad(),
            _with_progress(sink, examples.size, self.progress) as sink,
        ):
            call = Call(
                self.name, gradient.transformed, gradient.looped, examples, draws, hints, sink
            )
            call.run(self.chunk_size)
        if not gradient.params_were_read:
            advice.params_were_not_read(self.name, hints)


class _Stacked:
    """Stacks the gradients and the aux."""

    def __init__(self, name: str, size: int, has_aux: bool, keep_layout: bool) -> None:
        self._has_aux = has_aux
        self.grads, self.aux = Stack(name, size, keep_layout=keep_layout), Stack(name, size)

    def add_group(self, rows: Rows, result: Result) -> None:
        grads, _, aux = pytree.tree_unflatten(result.leaves, result.structure)
        self.grads.add_group(rows, Result(grads, mapping.list_of(len(grads))))
        if self._has_aux:
            self.aux.add_group(rows, Result(*pytree.tree_flatten(aux)))

    def add_example(self, row: int, result: Outcome) -> None:
        grads, _, aux = result
        self.grads.add_leaves(row, grads, mapping.list_of(len(grads)))
        if self._has_aux:
            self.aux.add_example(row, aux)


class _ClippedSum:
    """Adds up the clipped gradients, and stacks the norms, the losses and the aux in `rest`."""

    def __init__(self, name: str, size: int, max_norm: float) -> None:
        self._max_norm = max_norm
        self.sums: list[Tensor] = []
        self.rest = Stack(name, size)

    def add_group(self, rows: Rows, result: Result) -> None:
        grads, losses, aux = pytree.tree_unflatten(result.leaves, result.structure)
        norms = Batched(self._add([grad.front() for grad in grads]), 0)
        self.rest.add_group(rows, Result(*pytree.tree_flatten((norms, losses, aux))))

    def add_example(self, row: int, result: Outcome) -> None:
        grads, loss, aux = result
        self.rest.add_example(row, (self._add([grad[None] for grad in grads])[0], loss, aux))

    def _add(self, grads: list[Tensor]) -> Tensor:
        may_branch = not (transforms.is_transformed() or transforms.is_traced())
        sums, norms = clip_and_sum(grads, self._max_norm, may_branch=may_branch)
        if not self.sums:
            self.sums = sums
        elif may_branch:
            for total, part in zip(self.sums, sums, strict=True):
                total += part
        else:  # an enclosing vmap may batch one group's sum and not another's
            self.sums = [total + part for total, part in zip(self.sums, sums, strict=True)]
        return norms


def _laid_out_as(param: Tensor, grad: Tensor) -> Tensor:
    """With the dtype and strides of `param`, which fused optimizers take for granted."""
    if grad.dtype == param.dtype and grad.stride() == param.stride():
        return grad
    strides = torch.empty_like(param, device="meta").stride()
    return grad.new_empty_strided(param.shape, strides, dtype=param.dtype).copy_(grad)


@dataclass
class _Progress:
    sink: Sink
    advance: Callable[[int], object]

    def add_group(self, rows: Rows, result: Result) -> None:
        self.sink.add_group(rows, result)
        self.advance(len(rows))

    def add_example(self, row: int, result: Any) -> None:
        self.sink.add_example(row, result)
        self.advance(1)


@contextlib.contextmanager
def _with_progress(sink: Sink, total: int, show: bool) -> Iterator[Sink]:
    if not show:
        yield sink
        return
    from tqdm.auto import tqdm  # slow to import

    with tqdm(total=total, unit="example") as bar:
        yield _Progress(sink, bar.update)
