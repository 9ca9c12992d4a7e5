"""What each gradient function does with the results of a group, or of one example."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from batchrules._control_flow.arguments import Rows
from batchrules._control_flow.attempts import Result
from batchrules._control_flow.groups import Sink
from batchrules._control_flow.results import Stack
from batchrules._core import mapping, transforms
from batchrules._core.plumbing import Batched
from batchrules._per_sample import clipping
from batchrules._per_sample.factors.factored import Factored
from batchrules._per_sample.factors.terms import with_tensors
from batchrules._per_sample.gradient import Outcome
from batchrules._per_sample.measuring import Gradients


class Stacked:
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


class Reduced:
    """Hands each group's gradients to `reduce(grads, rows)`, which returns a row for each example.

    `rest` stacks those rows, the losses, and the aux if there is one.
    """

    def __init__(
        self,
        name: str,
        size: int,
        params: list[Tensor],
        reduce: Callable[[Gradients, Rows], Tensor],
    ) -> None:
        self._params, self._reduce = params, reduce
        self._dtype = clipping.norm_dtype(params)
        self.rest = Stack(name, size)

    def add_group(self, rows: Rows, result: Result) -> None:
        """Of a function that `packing` made."""
        (packed, *others), size = result.leaves, len(rows)
        front = lambda x: Batched(*mapping.remove_batch_dim(x, packed.level), size).front()
        reduced = Batched(self._run(packed.grads, rows, front), 0)
        self.rest.add_group(rows, Result([reduced, *others], result.structure))

    def add_example(self, row: int, result: Outcome) -> None:
        grads, loss, aux = result
        reduced = self._run(grads, [row], lambda tensor: tensor[None])
        self.rest.add_example(row, (reduced[0], loss, *_present(aux)))

    def _run(self, grads: list[Any], rows: Rows, front: Callable[[Tensor], Tensor]) -> Tensor:
        def with_examples(grad: Any, param: Tensor) -> Tensor | Factored | None:
            if not isinstance(grad, list):
                return None if grad is None else front(grad)
            terms = [with_tensors(term, front) for term in grad]
            return Factored(param, terms, len(rows), self._dtype)

        with transforms.without_autocast():
            return self._reduce(list(map(with_examples, grads, self._params)), rows)


@dataclass
class _Packed:
    grads: list[Any]
    level: int  # of the vmap that batches them


def packing(batched: Callable[[Any, Any], Outcome]) -> Callable[[Any, Any], Any]:
    """Makes the gradients one leaf of the result, which spares two walks over all their terms."""

    def run(attempt: Any, example: Any) -> tuple[Any, ...]:
        grads, loss, aux = batched(attempt, example)
        return _Packed(grads, transforms.current_level()), loss, *_present(aux)

    return run


def _present(aux: Any) -> tuple[Any, ...]:
    """Leaves out the empty tuple that stands for no aux, as a flat result is quicker to walk."""
    return () if type(aux) is tuple and not aux else (aux,)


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
def with_progress(sink: Sink, total: int) -> Iterator[Sink]:
    from tqdm.auto import tqdm  # slow to import

    with tqdm(total=total, unit="example") as bar:
        yield _Progress(sink, bar.update)
