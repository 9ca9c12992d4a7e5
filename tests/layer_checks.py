"""What the tests of the layer rules share."""

import torch
from torch.func import grad, jvp, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import batchrules


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def rand(*shape):
    return 0.1 + 0.8 * torch.rand(shape, dtype=torch.float64)


def loop(fn, in_dims):
    """Loops in place of `vmap(fn, in_dims)`, for one result or a tuple and dims of 0 or None."""

    def run(*args):
        size = len(args[in_dims.index(0)])
        pairs = list(zip(args, in_dims, strict=True))
        rows = [fn(*(arg if dim is None else arg[i] for arg, dim in pairs)) for i in range(size)]
        if isinstance(rows[0], tuple):
            return tuple(map(torch.stack, zip(*rows, strict=True)))
        return torch.stack(rows)

    return run


def assert_matches_stock(transform, fn, in_dims, *args, **tolerances):
    """Compares `transform(vmap(fn))` with the same over stock's loop."""
    with batchrules.disabled():
        expected = transform(loop(fn, in_dims))(*args)
    assert_close(transform(vmap(fn, in_dims))(*args), expected, **tolerances)


def assert_large_batch_matches_stock(transform, fn, in_dims, *args, **tolerances):
    """Runs `assert_matches_stock` at a size that passes every rule's `min_elements`.

    The batch repeats the given examples in a random order, so the loop runs only those few.
    """
    examples = args[in_dims.index(0)]
    picks = torch.randint(len(examples), ((1 << 17) // examples[0].numel() + 1,))

    def large_batch(*args):
        picked = (x if dim is None else x[picks] for x, dim in zip(args, in_dims, strict=True))
        return vmap(fn, in_dims)(*picked)

    def repeated_loop(*args):
        return tree_map(lambda result: result[picks], loop(fn, in_dims)(*args))

    with batchrules.disabled():
        expected = transform(repeated_loop)(*args)
    actual = transform(large_batch)(*args)
    assert_close(actual, expected, **tolerances)
    return actual


def itself(fn):
    return fn


def gradient(fn):
    """Differentiates by the first argument a sum that weighs every element differently."""
    return grad(lambda *args: fn(*args).sin().sum())


def tangent(fn):
    return lambda x, *rest: jvp(lambda x: fn(x, *rest), (x,), (x.cos(),))[1]


def backward(fn):
    """Computes what `gradient` does, by plain autograd."""

    def run(x, *rest):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(fn(x, *rest).sin().sum(), x)[0]

    return run


OUTER = [gradient, tangent, backward]
