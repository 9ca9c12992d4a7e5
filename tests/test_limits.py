"""What docs/limits.md says goes wrong does go wrong. test_docs.py runs its remedies."""

import contextlib
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functionalize, grad, replace_all_batch_norm_modules_, vmap
from torch.utils.checkpoint import checkpoint
from version_marks import CHECKPOINT_STARTS_WITH_FUNCTION

import batchrules

PAGE = (Path(__file__).parents[1] / "docs" / "limits.md").read_text(encoding="utf-8")
NORM = nn.BatchNorm1d(1)
WEIGHT = torch.ones((), requires_grad=True)


class WithContext(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: -x)


class WithoutRule(torch.autograd.Function):
    forward = staticmethod(lambda x: -x)
    setup_context = staticmethod(lambda ctx, inputs, output: None)


def use_a_stored_tensor(x, n):
    stored = []
    vmap(lambda x: stored.append(x) or x)(x)
    return stored[0] + 1


def mapped(*functions):
    return [vmap(f) for f in functions]


# Each takes x, of shape (2, 3), and a length for each of its rows.
CAUSES = {
    "the examples disagree": mapped(
        lambda x, n: x if n > 2 else -x,
        lambda x, n: x * n.item(),
        lambda x, n: x[:n].sum(),
        lambda x, n: x[torch.arange(3) < n].sum(),
    ),
    "result of the same shape": [batchrules.vmap(lambda x, n: x[:n])],
    "same size in the mapped dimension": [lambda x, n: vmap(sum)([x[0], x[1, :2]])],
    "cannot vmap over non-Tensor arguments": [lambda x, n: vmap(torch.mul)(x, 2)],
    "inplace arithmetic": mapped(lambda x, n: torch.zeros(5).__setitem__(slice(3), x)),
    "out= or view ops": mapped(lambda x, n: torch.add(x, x, out=torch.empty(3))),
    "would mutate a captured Tensor": mapped(grad(lambda x, n: NORM.running_mean.add_(1).sum())),
    "Batch norm got a batched tensor": mapped(lambda x, n: NORM(x[:, None])),
    "randomness error mode": mapped(lambda x, n: F.dropout(x)),
    "doesn't have storage": mapped(lambda x, n: x.numpy()),
    "escaped from inside": [use_a_stored_tensor],
    "backward() called inside": mapped(lambda x, n: (WEIGHT * x).sum().backward()),
    "requires_grad_()": mapped(lambda x, n: x.requires_grad_()),
    "setup_context": mapped(lambda x, n: WithContext.apply(x)),
    "does not have vmap support": mapped(lambda x, n: WithoutRule.apply(x)),
    "saved tensor hooks": mapped(grad(lambda x, n: checkpoint(torch.sum, x, use_reentrant=False))),
}


@pytest.mark.parametrize("message", CAUSES)
def test_each_cause_raises_the_message_that_the_page_quotes(message):
    assert f"`{message}`" in PAGE
    causes = CAUSES[message]
    if message == "saved tensor hooks" and CHECKPOINT_STARTS_WITH_FUNCTION:
        message = "does not have vmap support"
    for cause in causes:
        with pytest.raises((RuntimeError, ValueError), match=re.escape(message)):
            cause(torch.randn(2, 3), torch.tensor([2, 3]))


@pytest.mark.filterwarnings("ignore:.*one at a time")
def test_our_vmap_runs_batch_norm_in_train_mode_as_a_loop_does():
    ours, looped, x = nn.BatchNorm1d(2), nn.BatchNorm1d(2), torch.randn(4, 1, 2, 5)
    torch.testing.assert_close(batchrules.vmap(ours)(x), torch.stack([looped(row) for row in x]))
    torch.testing.assert_close(ours.state_dict(), looped.state_dict())


def test_replaced_batch_norm_normalises_each_example_alone():
    norm, x = replace_all_batch_norm_modules_(nn.BatchNorm1d(2)), torch.randn(4, 2, 5)
    torch.testing.assert_close(vmap(lambda x: norm(x[None])[0])(x), F.instance_norm(x))


@pytest.mark.parametrize("rules", [contextlib.nullcontext, batchrules.disabled], ids=["on", "off"])
def test_functionalize_raises_inside_grad_with_rules_on_or_off(rules):
    def assigned(x):
        y = x.clone()
        y[:2] = 2 * x[1:]
        return y.sum()

    with rules():
        with pytest.raises(RuntimeError, match="derivative for aten::copy is not implemented"):
            grad(functionalize(assigned))(torch.ones(3))
        assert functionalize(grad(assigned))(torch.ones(3)).tolist() == [0, 2, 3]
