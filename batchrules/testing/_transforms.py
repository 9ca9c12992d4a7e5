"""The four transforms, each as a function for vmap to map and the rows to map it over."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.func import jvp, vjp

from batchrules.testing._example import ROWS, Example, Rows, is_continuous, noise

Function = Callable[..., Sequence[Tensor]]
T = TypeVar("T")


@dataclass
class Problem:
    """A function and its arguments. The first `primals` are the example's; vectors follow."""

    example: Example
    build: Callable[[], Function]  # called anew with the rules on and off
    rows: list[Rows]
    primals: int
    has_tangents: bool = False
    _references: dict[tuple[int, ...], Sequence[Tensor]] = field(default_factory=dict, init=False)

    def reference(self, chosen: tuple[int, ...]) -> Sequence[Tensor]:
        """Returns the results for one row of each argument. The rules must be off."""
        if chosen not in self._references:
            arguments = (rows[row] for rows, row in zip(self.rows, chosen, strict=True))
            self._references[chosen] = self.build()(*arguments)
        return self._references[chosen]


def _plain(example: Example) -> Problem:
    return Problem(example, lambda: example, example.rows, len(example.rows))


def _vmap_vjp(example: Example) -> Problem:
    wrt, (results, _) = _differentiable(example, _vjp)
    n = len(example.rows)

    def gradients(*tensors: Tensor) -> Sequence[Tensor]:
        return _vjp(example, wrt, tensors[:n])[1](list(tensors[n:]))

    return Problem(example, lambda: gradients, example.rows + _vectors(results), n)


def _jacrev(example: Example) -> Problem:
    """As in `jacrev`, the forward pass runs outside vmap."""
    wrt, (results, _) = _differentiable(example, _vjp)

    def build() -> Function:
        _, pullback = _vjp(example, wrt, [rows[0] for rows in example.rows])
        return lambda *cotangents: pullback(list(cotangents))

    return Problem(example, build, _vectors(results), 0)


def _vmap_jvp(example: Example) -> Problem:
    wrt, _ = _differentiable(example, lambda e, wrt, xs: _jvp(e, wrt, xs, [xs[i] for i in wrt]))
    n = len(example.rows)

    def derivatives(*tensors: Tensor) -> Sequence[Tensor]:
        return _jvp(example, wrt, tensors[:n], tensors[n:])

    tangents = _vectors([example.rows[i][0] for i in wrt])
    return Problem(example, lambda: derivatives, example.rows + tangents, n, has_tangents=True)


# Each raises if stock torch cannot run its transform on the example, outside vmap.
TRANSFORMS: dict[str, Callable[[Example], Problem]] = {
    "vmap": _plain,
    "vmap_vjp": _vmap_vjp,
    "jacrev": _jacrev,
    "vmap_jvp": _vmap_jvp,
}


def _partial(example: Example, wrt: list[int], tensors: Sequence[Tensor]) -> Function:
    """Makes the example's continuous results a function of the tensors at `wrt`."""

    def fn(*primals: Tensor) -> list[Tensor]:
        given = dict(zip(wrt, primals, strict=True))
        results = example(*(given.get(i, tensor) for i, tensor in enumerate(tensors)))
        return list(filter(is_continuous, results))

    return fn


def _vjp(example: Example, wrt: list[int], tensors: Sequence[Tensor]) -> Any:
    fn = _partial(example, wrt, tensors)
    return vjp(lambda *xs: [t for t in fn(*xs) if t.requires_grad], *(tensors[i] for i in wrt))


def _jvp(
    example: Example, wrt: list[int], tensors: Sequence[Tensor], tangents: Sequence[Tensor]
) -> Any:
    primals = tuple(tensors[i] for i in wrt)
    return jvp(_partial(example, wrt, tensors), primals, tuple(tangents))[1]


def _differentiable(
    example: Example, derive: Callable[[Example, list[int], list[Tensor]], T]
) -> tuple[list[int], T]:
    """Returns the arguments that `derive` accepts, and its result. It may refuse class weights."""
    attempt = functools.partial(derive, example)
    tensors = [rows[0] for rows in example.rows]
    candidates = [i for i, tensor in enumerate(tensors) if is_continuous(tensor)]
    with contextlib.suppress(Exception):
        return candidates, attempt(candidates, tensors)
    wrt = []
    for i in candidates:
        with contextlib.suppress(Exception):
            attempt([i], tensors)
            wrt.append(i)
    return wrt, attempt(wrt, tensors)


def _vectors(likes: Sequence[Tensor]) -> list[Rows]:
    generator = torch.Generator().manual_seed(1)
    return [[noise(like, generator) for _ in range(ROWS)] for like in likes]
