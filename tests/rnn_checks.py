"""What the tests of recurrent layers and cells share."""

import torch
from torch.func import (
    functional_call,
    grad,
    linearize,
    vmap,
)
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import batchrules

F64 = torch.float64
EXACT = {"rtol": 1e-9, "atol": 1e-11}


def run(module, params, x, state=None):
    return functional_call(module, params, (x, state))


def loss_of(module):
    """A loss in which every output counts, each position with its own weight."""

    def loss(*args):
        outputs = tree_leaves(run(module, *args))
        return sum((y.flatten() + torch.arange(y.numel())).sin().real.sum() for y in outputs)

    return loss


def perturbed_batch(tree, size):
    """Different examples, stacked."""
    return tree_map(lambda t: t + 0.1 * torch.randn(size, *t.shape, dtype=t.dtype), tree)


def autograd(f):
    def gradients(*args):
        args = tree_map(lambda t: t.detach().requires_grad_(), args)
        f(*args).backward()
        return tree_map(lambda t: t.grad, args)

    return gradients


def loop(f, in_dims):
    def mapped(*args):
        size = next(len(tree_leaves(a)[0]) for a, d in zip(args, in_dims, strict=True) if d == 0)
        rows = [
            f(*(tree_map(lambda t, i=i, d=d: t if d is None else t[i], a) for a, d in pairs))
            for i in range(size)
            for pairs in [zip(args, in_dims, strict=True)]
        ]
        return tree_map(lambda *ts: torch.stack(ts), *rows)

    return mapped


def stock(f, *args):
    with batchrules.disabled():
        return f(*args)


def check_gradients(module, args, in_dims, size=3, **tolerance):
    args = [
        a if d is None else perturbed_batch(a, size) for a, d in zip(args, in_dims, strict=True)
    ]
    loss = loss_of(module)
    got = vmap(grad(loss, tuple(range(len(args)))), in_dims)(*args)
    assert_close(got, stock(loop(autograd(loss), in_dims), *args), **(tolerance or EXACT))


def check_linearize(f, x):
    tangents = torch.randn(2, *x.shape)
    push = linearize(f, x)[1]
    got = [push(tangent) for tangent in tangents]
    expected = [stock(torch.autograd.functional.jvp, f, x, tangent)[1] for tangent in tangents]
    assert_close(got, expected)
