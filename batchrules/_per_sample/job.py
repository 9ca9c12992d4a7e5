"""What the gradient functions share: the checks of their options, and the walk over a batch."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

import torch

from batchrules._control_flow.arguments import Arguments, has_own_functions
from batchrules._control_flow.draws import Draws
from batchrules._control_flow.groups import Call, Sink
from batchrules._control_flow.hints import hints_for
from batchrules._control_flow.state.keeper import Keeper, Policy
from batchrules._control_flow.state.store import named_by
from batchrules._control_flow.vmap import check_chunk_size
from batchrules._core import transforms
from batchrules._per_sample import advice, sinks
from batchrules._per_sample.gradient import Gradient, is_differentiated
from batchrules._per_sample.inputs import Params, describe, name_of_memory

Randomness = Literal["error", "different", "same"]
T = TypeVar("T")


@dataclass(frozen=True)
class Walk:
    """One try at a call of a gradient function, which may walk over more than one batch."""

    job: "Job"
    params: Params
    keeper: Keeper
    draws: Draws
    is_differentiated: bool  # by an enclosing transform or gradient function

    @property
    def can_read_values(self) -> bool:
        """Factoring needs concrete values. Inside a transform or a trace, gradients are formed."""
        return not (self.is_differentiated or transforms.is_transformed() or transforms.is_traced())

    @property
    def is_in_order(self) -> bool:
        """Whether each example finds the model as the one before it left it."""
        return self.keeper.policy is Policy.IN_ORDER

    def over(self, examples: Arguments, sink: Sink) -> None:
        """Hands `sink` an `Outcome` for each group or example, and frees it before the next."""
        job, params = self.job, self.params
        hints = hints_for(job.loss_fn, job.name)
        advice.check_params(job.name, params, hints)
        gradient = Gradient(
            job.name, job.loss_fn, job.has_aux, params, self.keeper, self.is_differentiated
        )
        batched: Callable[[Any, Any], Any] = gradient.batched
        if isinstance(sink, sinks.Reduced):
            batched = sinks.packing(batched)
            if self.can_read_values:
                gradient.keep_factors(limit_memory=job.chunk_size is None)
        special = next((i for i, x in enumerate(params.leaves) if has_own_functions(x)), None)
        reason = "" if special is None else f"grad would drop the class of {params.name(special)}"
        shown = (
            sinks.with_progress(sink, examples.size)
            if job.progress
            else contextlib.nullcontext(sink)
        )
        looped = functools.partial(gradient.looped, examples.with_batched)
        with shown as sink:
            call = Call(job.name, batched, looped, examples, self.draws, hints, sink, self.keeper)
            call.run(job.chunk_size, reason)
        if not gradient.params_were_read:
            advice.params_were_not_read(job.name, hints)


@dataclass(frozen=True)
class Job:
    name: str
    loss_fn: Callable[..., Any]
    chunk_size: int | None
    randomness: Randomness
    progress: bool
    has_aux: bool
    is_private: bool = False  # whether a model that an example changes is refused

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

    def run(self, params: Params, batches: list[Arguments], compute: Callable[[Walk], T]) -> T:
        """`compute` starts again if the model's state asks for it, so it makes its own sinks."""
        tensors = params.leaves + [leaf for batch in batches for leaf in batch.leaves]
        draws = Draws(self.randomness, tensors)
        named = named_by(self.loss_fn)
        name_of = functools.partial(name_of_memory, params, batches, named)
        keeper = Keeper(self.name, named, True, self.is_private, name_of)
        walk = Walk(self, params, keeper, draws, is_differentiated())
        policies = [Policy.ONCE]
        if self.randomness == "different":  # a lazy module draws its weights, but only once
            policies.append(Policy.AFTER_DUMMY)
        if not self.is_private:
            policies.append(Policy.IN_ORDER)

        def walk_once() -> T:
            # No graph, unless the caller's derivative would then take the result for a constant.
            with contextlib.nullcontext() if walk.is_differentiated else torch.no_grad():
                result = compute(walk)
                for batch in batches:
                    batch.write_edits()
            return result

        return keeper.run(policies, walk_once, draws)
