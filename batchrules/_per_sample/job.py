"""What the gradient functions share: the checks of their options, and the walk over a batch."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch

from batchrules._control_flow.arguments import Arguments
from batchrules._control_flow.draws import Draws
from batchrules._control_flow.groups import Call, Sink
from batchrules._control_flow.hints import hints_for
from batchrules._control_flow.vmap import check_chunk_size
from batchrules._core import transforms
from batchrules._per_sample import advice, sinks
from batchrules._per_sample.gradient import Gradient
from batchrules._per_sample.inputs import Params, describe

Randomness = Literal["error", "different", "same"]


def can_read_values() -> bool:
    """Factors need that. Inside a transform or a trace, every gradient is formed."""
    return not (transforms.is_transformed() or transforms.is_traced())


def recording() -> contextlib.AbstractContextManager[Any]:
    """No graph, unless an enclosing grad or jvp would then take the result for a constant."""
    return contextlib.nullcontext() if transforms.is_differentiated() else torch.no_grad()


@dataclass(frozen=True)
class Job:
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

    def run(
        self, params: Params, examples: Arguments, sink: Sink, draws: Draws | None = None
    ) -> None:
        """Hands `sink` an `Outcome` for each group or example, and frees it before the next."""
        hints = hints_for(self.loss_fn, self.name)
        advice.check_params(self.name, params, hints)
        gradient = Gradient(self.name, self.loss_fn, self.has_aux, params, examples.leaves)
        batched: Callable[[Any], Any] = gradient.batched
        if isinstance(sink, sinks.Reduced):
            batched = sinks.packing(batched)
            if can_read_values():
                gradient.keep_factors(limit_memory=self.chunk_size is None)
        draws = draws or Draws(self.randomness, params.leaves + examples.leaves)
        shown = (
            sinks.with_progress(sink, examples.size)
            if self.progress
            else contextlib.nullcontext(sink)
        )
        with recording(), shown as sink:
            call = Call(self.name, batched, gradient.looped, examples, draws, hints, sink)
            call.run(self.chunk_size)
        if not gradient.params_were_read:
            advice.params_were_not_read(self.name, hints)
