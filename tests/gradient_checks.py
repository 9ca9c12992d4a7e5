"""The reference for the gradient functions: ordinary backward passes on stock torch."""

import torch
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import batchrules


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64)


def dense_grad(leaf):
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()


def stacked(rows):
    return pytree.tree_map(lambda *column: torch.stack(column), *rows)


def loop(loss_fn, params, *batch):
    """Each example's gradient, shaped as `per_sample_grad` gives it."""
    rows = []
    with batchrules.disabled():
        for i in range(len(pytree.tree_leaves(batch)[0])):
            leaves = pytree.tree_map(lambda x: x.detach().requires_grad_(), params)
            loss_fn(leaves, *pytree.tree_map(lambda x, i=i: x[i], batch)).backward()
            rows.append(pytree.tree_map(dense_grad, leaves))
    return stacked(rows)


def check(loss_fn, params, *batch, batched, reference=None):
    """Both functions equal the loop over `reference`, and loop themselves only if not `batched`."""
    want = loop(reference or loss_fn, params, *batch)
    with batchrules.audit(strict=batched) as report:
        got = batchrules.per_sample_grad(loss_fn)(params, *batch)
        clipped = batchrules.clipped_grad(loss_fn, 0.5, 4)(params, *batch)
    assert batched or report.loops
    assert_close(got, want)
    norms = torch.cat([x.reshape(len(x), -1) for x in pytree.tree_leaves(want)], 1).norm(dim=1)
    weights = (0.5 / norms).clamp(max=1)
    assert_close(clipped.norms, norms)
    assert_close(clipped.grads, pytree.tree_map(lambda x: x.movedim(0, -1) @ weights, want))


def other_params(module):
    """Values unlike the module's own, so that a gradient at the wrong ones shows."""
    return {name: torch.randn_like(param) for name, param in module.named_parameters()}
