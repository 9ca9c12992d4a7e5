"""Transforms as layers around a function from tensors to a list of tensors.

Each can be computed in three ways: by torch.func, with loops in place of every vmap, and with
finite differences in place of every derivative but a first one in reverse mode.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.func import grad, jacfwd, jacrev, jvp, vmap

from batchrules.testing._example import is_continuous
from batchrules.testing._layouts import Level

Function = Callable[..., Sequence[Tensor]]
Way = Literal["transforms", "loops", "differences"]
DERIVATIVES = ("grad", "jvp", "jacrev", "jacfwd")


@dataclass(frozen=True)
class Derivative:
    kind: str  # in DERIVATIVES, or "backward" for plain autograd
    wrt: tuple[int, ...]
    follows: bool  # whether the tangent or cotangent is batched wherever the arguments are

    @property
    def is_forward(self) -> bool:
        return self.kind in ("jvp", "jacfwd")

    def __str__(self) -> str:
        return f"{self.kind}{list(self.wrt)}{'*' * self.follows}"


Layer = Level | Derivative


def compose(
    fn: Function, layers: Sequence[Layer], way: Way, step: float = 0.0, depth: int = 0
) -> Function:
    """`layers` are outermost first. `depth` counts the derivatives that `fn` is taken to have."""
    for layer in reversed(layers):
        if isinstance(layer, Level):
            fn = vmap(fn, layer.in_dims) if way == "transforms" else _looped(fn, layer)
            continue
        if way == "differences" and (layer.is_forward or depth):
            fn = _by_differences(fn, layer, depth, step)
        elif layer.is_forward:
            fn = _forward(fn, layer, depth, way == "transforms")
        else:
            fn = _reverse(fn, layer, depth, way == "transforms")
        depth += 1
    return fn


def _looped(fn: Function, level: Level) -> Function:
    def run(*xs: Tensor) -> list[Tensor]:
        rows = [fn(*example(xs, level, row)) for row in range(level.size)]
        return [torch.stack(column) for column in zip(*rows, strict=True)]

    return run


def example(xs: Sequence[Tensor], level: Level, row: int) -> list[Tensor]:
    pairs = zip(xs, level.in_dims, strict=True)
    return [x if dim is None else x.select(dim, row) for x, dim in pairs]


def _vector(like: Tensor, seed: int) -> Tensor:
    """Scattered numbers that depend only on the shape. A random op would be refused in a vmap."""
    angles = torch.arange(1, like.numel() + 1, dtype=torch.float64).view(like.shape) * (seed + 1.3)
    values = angles.square().cos() + (1j * angles.sin() if like.is_complex() else 0)
    return values.to(like.dtype)


def _varying(fn: Function, xs: Sequence[Tensor], wrt: Sequence[int]) -> Function:
    def run(*moved: Tensor) -> list[Tensor]:
        given = dict(zip(wrt, moved, strict=True))
        return list(filter(is_continuous, fn(*(given.get(i, x) for i, x in enumerate(xs)))))

    return run


def _directions(xs: Sequence[Tensor], depth: int) -> list[list[Tensor]]:
    return [[_vector(x, 50 * depth + 20 * n + i) for i, x in enumerate(xs)] for n in range(2)]


def _losses(ys: Sequence[Tensor], layer: Derivative) -> list[Tensor]:
    """Two numbers for `jacrev`, else one."""

    def loss(seed: int) -> Tensor:
        terms = [
            _vector(y, seed + i) * (y * (1 + y / 4) if layer.follows else y)
            for i, y in enumerate(ys)
        ]
        first, *others = [torch.real(term).sum() for term in terms]
        return sum(others, first)

    return [loss(7), loss(300)] if layer.kind == "jacrev" else [loss(7)]


def _forward(fn: Function, layer: Derivative, depth: int, batched: bool) -> Function:
    def run(*xs: Tensor) -> Sequence[Tensor]:
        part, primals = _varying(fn, xs, layer.wrt), tuple(xs[i] for i in layer.wrt)
        first, second = _directions(primals, depth)
        if layer.kind == "jvp":
            if layer.follows:
                first = [x.new_zeros(()) + t for x, t in zip(primals, first, strict=True)]
            values, tangents = jvp(part, primals, tuple(first))
            return [*values, *tangents]

        def on_plane(t: Tensor) -> Sequence[Tensor]:
            triples = zip(primals, first, second, strict=True)
            return part(*(x + (t[0] * a + t[1] * b).to(x.dtype) for x, a, b in triples))

        origin, axes = torch.zeros(2, dtype=torch.float64), torch.eye(2, dtype=torch.float64)
        if batched:
            return jacfwd(on_plane)(origin)
        columns = [jvp(on_plane, (origin,), (axis,))[1] for axis in axes]
        return [torch.stack(pair, -1) for pair in zip(*columns, strict=True)]

    return run


def _reverse(fn: Function, layer: Derivative, depth: int, batched: bool) -> Function:
    """The innermost derivative gives whole gradients. The others give them along one direction,
    so that finite differences can follow.
    """

    def run(*xs: Tensor) -> Sequence[Tensor]:
        part, primals = _varying(fn, xs, layer.wrt), [xs[i] for i in layer.wrt]
        losses = lambda *moved: _losses(part(*moved), layer)
        argnums = tuple(range(len(primals)))
        if layer.kind == "backward":
            leaves = [x.detach().requires_grad_() for x in primals]
            loss = losses(*leaves)[0] + torch.zeros((), requires_grad=True)  # it may be constant
            grads = torch.autograd.grad(loss, leaves, materialize_grads=True)
        elif layer.kind == "grad":
            grads = grad(lambda *moved: losses(*moved)[0], argnums)(*primals)
        elif batched:
            grads = jacrev(lambda *moved: torch.stack(losses(*moved)), argnums)(*primals)
        else:
            rows = [grad(lambda *m, n=n: losses(*m)[n], argnums)(*primals) for n in range(2)]
            grads = [torch.stack(pair) for pair in zip(*rows, strict=True)]
        if not depth:
            return list(grads)
        count = 2 if layer.kind == "jacrev" else 1
        pairs = zip(grads, _directions(primals, depth)[0], strict=True)
        return [sum(torch.real(g.conj() * t).reshape(count, t.numel()).sum(1) for g, t in pairs)]

    return run


def _by_differences(fn: Function, layer: Derivative, depth: int, step: float) -> Function:
    def run(*xs: Tensor) -> Sequence[Tensor]:
        part, primals = _varying(fn, xs, layer.wrt), [xs[i] for i in layer.wrt]

        def slopes(fn: Function, direction: list[Tensor]) -> list[Tensor]:
            pairs = list(zip(primals, direction, strict=True))
            right, left = (fn(*(x + h * t for x, t in pairs)) for h in (step, -step))
            return [(a - b) / (2 * step) for a, b in zip(right, left, strict=True)]

        first, second = _directions(primals, depth)
        if layer.kind == "jvp":
            return [*part(*primals), *slopes(part, first)]
        if layer.kind == "jacfwd":
            pairs = zip(slopes(part, first), slopes(part, second), strict=True)
            return [torch.stack(pair, -1) for pair in pairs]
        return [torch.stack(slopes(lambda *moved: _losses(part(*moved), layer), first))]

    return run
