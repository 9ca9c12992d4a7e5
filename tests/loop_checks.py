"""Compares `batchrules.vmap` with a Python loop over stock torch."""

import torch
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import batchrules

# Three examples of each sign, so that a split by the sign leaves none alone.
SIGNS = torch.tensor([1.0, -1.0, -1.0, 1.0, -1.0, 1.0], dtype=torch.double)


def signed(*shape):
    """Six distinct examples. All elements of each have its sign in SIGNS."""
    return (torch.rand(6, *shape, dtype=torch.double) + 0.1) * SIGNS.view(6, *[1] * len(shape))


def branch(x):
    return x.sin() if x.sum() > 0 else x * x


def unbatchable(x):
    """The identity, by way of something that only a loop can run."""
    x.detach().numpy()
    return x


def looped(func, in_dims=0):
    """Takes the place of `vmap`. Each argument is a tensor, or is shared."""

    def run(*args):
        dims = in_dims if isinstance(in_dims, tuple) else (in_dims,) * len(args)
        pairs = list(zip(args, dims, strict=True))
        size = next(x.size(dim) for x, dim in pairs if dim is not None)
        with batchrules.disabled():
            results = [
                func(*(x if dim is None else x.select(dim, row) for x, dim in pairs))
                for row in range(size)
            ]
        return pytree.tree_map(lambda *leaves: torch.stack(leaves), *results)

    return run


class Counted:
    """A function that counts its calls. A new one has no hints from earlier calls."""

    def __init__(self, func):
        self.func, self.calls = func, 0

    def __call__(self, *args, **kwargs):
        self.calls += 1
        return self.func(*args, **kwargs)


def thread_state():
    return (
        torch._C._dispatch_tls_local_include_set().raw_repr(),
        torch._C._dispatch_tls_local_exclude_set().raw_repr(),
        torch._C._functorch.maybe_current_level(),
        torch._C._len_torch_function_stack(),
        torch._C._autograd._saved_tensors_hooks_is_enabled(),
        torch.autograd.is_multithreading_enabled(),
        torch.is_grad_enabled(),
    )


def assert_same(actual, expected):
    assert_close(actual, expected, equal_nan=True)


def check(func, *args, in_dims=0, calls=None, splits=None, loops=False):
    """Asserts the loop's results and edits, and whether there was a last-resort loop."""
    ours, theirs = (pytree.tree_map_only(torch.Tensor, torch.clone, args) for _ in range(2))
    counted = Counted(func)
    with batchrules.audit(strict=not loops) as report:
        actual = batchrules.vmap(counted, in_dims)(*ours)
    assert_same((actual, ours), (looped(func, in_dims)(*theirs), theirs))
    assert bool(report.loops) == loops
    assert calls is None or counted.calls == calls
    assert splits is None or sum(report.splits.values()) == splits


def check_gradients(func, *args, in_dims=0, argnums=(0,), **expected):
    """As `check`, then with `grad` inside the vmap, and with a plain backward pass after it."""
    check(func, *args, in_dims=in_dims, **expected)
    total = lambda *args: func(*args).sin().sum()
    check(torch.func.grad(total, argnums), *args, in_dims=in_dims, **expected)

    def backward(vmap):
        inputs = [x.clone().requires_grad_(i in argnums) for i, x in enumerate(args)]
        losses = vmap(total, in_dims)(*inputs)
        weights = torch.arange(1, len(losses) + 1, dtype=losses.dtype)
        wanted = [inputs[i] for i in argnums]
        return torch.autograd.grad(losses, wanted, weights, materialize_grads=True)

    with batchrules.audit(strict=not expected.get("loops")):
        actual = backward(batchrules.vmap)
    assert_same(actual, backward(looped))
