"""Checks forward mode and second derivatives against finite differences of the plain gradient.

A loop of the same transform is no reference for these, since it shares the transform's formulas.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.func import jacfwd, jacrev, jvp

from batchrules.testing._example import Example, is_continuous, noise
from batchrules.testing._outcomes import Result

_STEP = 1e-7
_TOLERANCE = 1e-4  # relative to the size of the derivatives
_SMOOTH = _TOLERANCE / 4  # how closely the differences must agree with each other
_DIRECTIONS = 2


def _jvp(fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Differentiates `fn` along the first direction."""
    return lambda t: jvp(fn, (t,), (torch.eye(_DIRECTIONS, dtype=t.dtype)[0],))[1]


DERIVATIVES: dict[str, Callable[[Any], Callable[[Tensor], Tensor]]] = {
    "jvp": _jvp,
    "jacfwd_jacfwd": lambda fn: jacfwd(jacfwd(fn)),
    "jacfwd_jacrev": lambda fn: jacfwd(jacrev(fn)),
    "jacrev_jacfwd": lambda fn: jacrev(jacfwd(fn)),
    "jacrev_jacrev": lambda fn: jacrev(jacrev(fn)),
}


def _every_other(x: Tensor, value: Any) -> Tensor:
    return x.where(torch.arange(x.numel()).view(x.shape) % 2 == 1, value)


def _scaled_identity(x: Tensor) -> Tensor:
    return 2 * torch.eye(*x.shape[-2:], dtype=x.dtype).expand_as(x) if x.dim() > 1 else x


# Values at which a formula may fail though the function is smooth.
SPECIAL_VALUES: dict[str, Callable[[Tensor], Tensor]] = {
    "zeros": lambda x: _every_other(x, 0),
    "ties": lambda x: _every_other(x, x.flatten()[:1].sum()),
    "values far apart": lambda x: 200 * x,
    "repeated singular values": _scaled_identity,
}


class Plane:
    """A random scalar function of an example's results, on a random plane through its arguments.

    Its Hessian is small whatever the op, and a wrong element of the op's own shows in it.
    """

    def __init__(self, example: Example, tensors: Sequence[Tensor], wrt: Sequence[int]) -> None:
        self._example, self._tensors = example, tensors
        generator = torch.Generator().manual_seed(2)
        self._directions = {
            i: [noise(tensors[i], generator) for _ in range(_DIRECTIONS)] for i in wrt
        }
        self._weights = []
        for result in self._results(tensors):
            size = 1 + result.nan_to_num(0, 0, 0).abs()
            self._weights.append([noise(result, generator) / size**n for n in (1, 2)])

    def __call__(self, t: Tensor) -> Tensor:
        moved = list(self._tensors)
        for i, directions in self._directions.items():
            # Term by term. A reduction would give memory to the tangents that torch knows to be
            # zero, and so hide an op that fails on them.
            moved[i] = sum(map(torch.mul, directions, t), moved[i])
        # The square makes the cotangent depend on the arguments.
        pairs = zip(self._results(moved), self._weights, strict=True)
        first, *others = [(y * (a + b * y)).sum() for y, (a, b) in pairs]
        return sum(others, first)

    def _results(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        results = filter(is_continuous, self._example(*tensors))
        return [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]

    def value_and_gradient(self, t: Tensor) -> Tensor:
        """Computes the value and the gradient by plain autograd, and joins them in one vector."""
        t = t.clone().requires_grad_()
        value = self(t)
        return torch.cat([value.detach()[None], *torch.autograd.grad(value, t)])


@dataclass
class Differences:
    """A plane's derivatives at its origin."""

    plane: Plane
    gradient: Tensor
    hessian: Tensor | None  # None at a kink of the gradient

    def check(self, name: str) -> Result:
        expected = self.gradient[0] if name == "jvp" else self.hessian
        if expected is None:
            return Result("n/a")
        try:
            actual = DERIVATIVES[name](self.plane)(torch.zeros_like(self.gradient))
        except Exception as error:
            return Result("error", f"{type(error).__name__}: {error}", error)
        if _agree(actual, expected, self.gradient, _TOLERANCE):
            return Result("ok")
        got, want = (", ".join(f"{x:.5g}" for x in each.flatten()) for each in (actual, expected))
        kind = "a finite value" if actual.isfinite().all() else "NaN or inf"
        return Result("wrong", f"it gave {kind} ({got}), and finite differences ({want})")


def _agree(actual: Tensor, expected: Tensor, gradient: Tensor, tolerance: float) -> bool:
    scale = expected.abs().max() + gradient.abs().max() + 1e-3
    return bool(((actual - expected).abs() <= tolerance * scale).all() and scale.isfinite())


def differences(example: Example, tensors: Sequence[Tensor], wrt: list[int]) -> Differences | None:
    """Takes finite differences, or returns None at a kink or if the plain gradient is wrong.

    The rules must be off.
    """
    steps = _STEP * torch.eye(_DIRECTIONS, dtype=torch.float64)
    try:
        plane = Plane(example, tensors, wrt)
        gradient = plane.value_and_gradient(0 * steps[0])[1:]
        far_left, left, right, far_right = (
            torch.stack([plane.value_and_gradient(n * step) for step in steps])
            for n in (-2, -1, 1, 2)
        )
    except Exception:
        return None
    central = (right - left) / (2 * _STEP)
    slopes = central, (left - far_left) / _STEP, (far_right - right) / _STEP
    if not all(_agree(slope[:, 0], gradient, gradient, _SMOOTH) for slope in slopes):
        return None
    hessian = central[:, 1:]
    smooth = all(_agree(slope[:, 1:], hessian, gradient, _SMOOTH) for slope in slopes)
    return Differences(plane, gradient, hessian if smooth else None)


def variants(example: Example, turn: int) -> Iterator[tuple[str, Differences]]:
    """Yields the example as given, and then with one special value and one argument that varies.

    `turn` chooses those, so that an entry's samples share them out. The rules must be off.
    """
    given = [rows[0] for rows in example.rows]
    wrt = [i for i in range(len(given)) if _has_gradient(example, given, i)]
    if not wrt:
        return
    if found := differences(example, given, wrt):
        yield "as given", found
    name, special = list(SPECIAL_VALUES.items())[turn % len(SPECIAL_VALUES)]
    i = wrt[(turn + turn // len(SPECIAL_VALUES)) % len(wrt)]
    if found := differences(example, [*given[:i], special(given[i]), *given[i + 1 :]], [i]):
        yield f"with {name} in {example.names[i]}", found


def _has_gradient(example: Example, tensors: Sequence[Tensor], i: int) -> bool:
    if tensors[i].dtype.to_real() == torch.float64 and tensors[i].numel():
        with contextlib.suppress(Exception):
            Plane(example, tensors, [i]).value_and_gradient(torch.zeros(_DIRECTIONS).double())
            return True
    return False
