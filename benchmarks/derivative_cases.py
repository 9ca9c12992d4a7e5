"""Cases for rules.py: the ops whose tangent or second derivative we replace.

The inputs are far from the zeros and ties at which stock is wrong, so these show what that costs.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from tensor_cases import Cases, aten, find
from torch import Tensor
from torch.func import grad, jvp

Function = Callable[[Tensor], Tensor]


def tangent(fn: Function, direction: Tensor) -> Function:
    return lambda x: jvp(fn, (x,), (direction,))[1]


def gradient(fn: Function) -> Function:
    return grad(lambda x: fn(x).square().sum())


def on_a_result(fn: Function) -> Function:
    """Gives an in-place op a result to edit, as the examples would share a clone's tangent."""
    return lambda x: fn(x.sin())


def cases(batch: int, scale: int) -> Cases:
    n = 16 * scale
    x = torch.rand(batch, n, n) / 2 + 0.25
    a = x @ x.mT / n**2 + torch.diag(torch.linspace(0.8, 1.2, n))
    other, index = x[0], x[0].argsort()
    unary = "hardsigmoid", "logit", "mish", "sinc"
    elementwise = {name: find(name) for name in (*unary, "glu")}
    elementwise |= {f"{name}_": on_a_result(find(f"{name}_")) for name in unary}
    elementwise |= {
        "logaddexp": partial(torch.logaddexp, other),
        "logaddexp2": partial(torch.logaddexp2, other),
        "logit, clamped": lambda x: x.logit(0.3),
        "times a constant": lambda x: (x * other).sin(),
        "pow": lambda x: x**other,
        "renorm": lambda x: x.renorm(2, 0, 1),
        "with_logits": lambda x: F.binary_cross_entropy_with_logits(x, other),
        "nll_loss": lambda x: F.nll_loss(x, index[0]),
        "cumprod": lambda x: x.cumprod(0),
        "cumprod_": on_a_result(lambda x: x.cumprod_(0)),
        "logcumsumexp": lambda x: x.logcumsumexp(0),
        "_safe_softmax": lambda x: aten._safe_softmax(x, 0),
        "layer_norm": lambda x: F.layer_norm(x * other, (n,), other[0]),
        "batch_norm": lambda x: F.batch_norm(x * other, None, None, other[0], None, True),
        "weight_norm": lambda x: torch._weight_norm(x, x[:, :1]),
        "binary_cross_entropy": lambda x: F.binary_cross_entropy(x, other),
        "huber_loss": lambda x: F.huber_loss(x, other),
        "soft_margin_loss": lambda x: F.soft_margin_loss(x, other),
        "pow of numbers": lambda x: x**3 + 2 ** (1 - x),
        "norm": lambda x: (x - 0.5).relu().norm(dim=1),
        "pairwise_distance": lambda x: F.pairwise_distance(x, other),
        "dist": lambda x: torch.dist(x, other + 1),
        "std": lambda x: x.std(1),
        "std_mean": lambda x: torch.std_mean(x, 1)[0],
        "cdist": lambda x: torch.cdist(x, other + 1),
        "scatter_reduce sum": lambda x: x.scatter_reduce(1, index, x, "sum"),
        "scatter_reduce_ sum": lambda x: x.clone().scatter_reduce_(1, index, x, "sum"),
    }
    of_matrices = {
        "det": torch.linalg.det,
        "slogdet": lambda a: torch.linalg.slogdet(a)[1],
        "solve": lambda a: torch.linalg.solve(a, other),
        "eigh": lambda a: torch.linalg.eigh(a)[0],
        "eig": lambda a: torch.linalg.eig(a)[0].abs(),
        "nuclear norm": lambda a: torch.linalg.matrix_norm(a, "nuc"),
        "cholesky": torch.cholesky,
        "cholesky_inverse": lambda a: (a + other / 2).tril().cholesky_inverse(),
        "cholesky_solve": lambda a: other.cholesky_solve(a.tril()),
        "triangular_solve": lambda a: other.triangular_solve(a.triu())[0],
        "householder_product": lambda a: torch.linalg.householder_product(a[:, :4], other[0, :4]),
    }
    forward = partial(tangent, direction=other + other.T - 1)
    dropped = lambda x: aten.native_dropout_backward(x, other > 0.5, 2)
    result: Cases = {"native_dropout_backward, jvp": (forward(dropped), x)}
    for functions, point in ((elementwise, x), (of_matrices, a)):
        for name, fn in functions.items():
            result[f"{name}, jvp"] = forward(fn), point
            result[f"{name}, jvp of jvp"] = forward(forward(fn)), point
            result[f"{name}, jvp of grad"] = forward(gradient(fn)), point
            result[f"{name}, grad of jvp"] = gradient(forward(fn)), point
            result[f"{name}, grad of grad"] = gradient(gradient(fn)), point
    return result
