"""`batchrules.vmap` and the gradient functions off the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from gradient_checks import loop
from simulated_device import GENERATOR, SIMULATED, recorded, to_cpu, to_simulated
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import batchrules
from batchrules._per_sample.factors import graph


class Tagger(nn.Module):
    """Has each kind of layer whose gradient is factored."""

    def __init__(self, depth=1):
        super().__init__()
        self.embedding, self.bag = nn.Embedding(50, 24, padding_idx=0), nn.EmbeddingBag(50, 24)
        self.convolution, self.lstm = nn.Conv1d(24, 24, 3, padding=1), nn.LSTM(24, 24)
        self.layers = nn.Sequential(*(nn.Linear(24, 24) for _ in range(depth)), nn.RMSNorm(24))

    def forward(self, tokens):
        x = self.convolution(self.embedding(tokens).T).T + self.bag(tokens[None])
        return F.linear(self.layers(self.lstm(x)[0]), self.embedding.weight)


@pytest.fixture(autouse=True)
def factored_at_any_size(monkeypatch):
    monkeypatch.setattr(graph, "FEWEST_FACTORED", 0)


def loss_of(model):
    return lambda params, tokens: F.cross_entropy(functional_call(model, params, tokens), tokens)


def problem(examples=6, depth=1):
    model = Tagger(depth).double()
    params = {name: p.detach() for name, p in model.named_parameters()}
    return model, params, torch.randint(50, (examples, 5))


def clipped(model, params, tokens, limit):
    grads = loop(loss_of(model), params, tokens)
    norms = torch.cat([x.flatten(1) for x in grads.values()], 1).norm(dim=1)
    weights = (limit / norms).clamp(max=1)
    return {name: x.movedim(0, -1) @ weights for name, x in grads.items()}, norms


@pytest.mark.parametrize(("examples", "depth"), [(3, 1), (20, 6)])
def test_clipping_waits_for_the_device_a_few_times_whatever_the_size(examples, depth):
    model, *args = problem(examples, depth)
    moved = to_simulated(args)
    with recorded() as work, batchrules.audit(strict=True):
        got = batchrules.clipped_grad(loss_of(model), 0.5)(*moved)
    assert len(work.to_host) <= 5
    assert work.to_device == []
    assert len(work.launches) <= 450 + 25 * depth
    assert_close(to_cpu((got.grads, got.norms)), clipped(model, *args, 0.5))


def test_per_sample_gradients_never_wait_for_the_device():
    model, *args = problem()
    moved = to_simulated(args)
    with recorded() as work, batchrules.audit(strict=True):
        got = batchrules.per_sample_grad(loss_of(model))(*moved)
    assert work.to_host == work.to_device == []
    assert_close(to_cpu(got), loop(loss_of(model), *args))


def test_inner_products_of_gradients_match_the_cpus():
    model, params, tokens = problem()
    args, dots = (params, (tokens[:2],), (tokens[2:],)), batchrules.grad_dots(loss_of(model))
    with batchrules.audit(strict=True):
        assert_close(dots(*to_simulated(args)).cpu(), dots(*args))


def test_the_backward_pass_that_keeps_factors_stays_on_the_callers_thread():
    """A GPU has an autograd thread of its own, which would not see what this thread asked for."""
    model, *args = problem()
    threaded = []
    with pytest.MonkeyPatch.context() as patch:
        backward = graph.Graph.backward
        note = lambda: threaded.append(torch._C._is_multithreading_enabled())
        patch.setattr(graph.Graph, "backward", lambda *xs, **kw: note() or backward(*xs, **kw))
        batchrules.clipped_grad(loss_of(model), 0.5)(*args)
        batchrules.clipped_grad(loss_of(model), 0.5, 1)(*args)
        batchrules.grad_dots(loss_of(model))(args[0], (args[1],), (args[1][:1],))
    assert threaded and not any(threaded)


def test_a_branch_waits_for_the_device_once_in_each_call():
    xs = torch.randn(20, 3)
    f, moved = batchrules.vmap(lambda x: x.sin() if x.sum() > 0 else x.cos()), xs.to(SIMULATED)
    with recorded() as work:
        got = f(moved)
    assert len(work.to_host) == 3  # the batch, and then its two groups
    assert_close(got.cpu(), f(xs))


def dropped_then_split(x):
    """With a branch on a draw. Drawing again after the split would favour the likelier side."""
    kept = F.dropout(x, 0.2)
    return kept.sign() if kept[0] else kept.sign().neg()


def check_dropout(device):
    xs = torch.ones(2, 50, device=device)
    f = batchrules.vmap(dropped_then_split, randomness="different")
    with batchrules.audit(strict=True):
        draws = torch.cat([f(xs) for _ in range(200)]).cpu()
    assert 0.12 < (draws[:, 0] == 0).double().mean() < 0.28  # four standard deviations
    assert len(draws.abs().unique(dim=0)) > 390

    branching = lambda x: F.dropout(x.abs(), 0.5) if x[0] > 0 else F.dropout(-x, 0.5)
    xs[1] = -1
    same = batchrules.vmap(branching, randomness="same")
    first, second = same(xs).cpu(), same(xs).cpu()
    assert torch.equal(first[0], first[1])
    assert not torch.equal(first, second)


def test_dropout_follows_the_devices_generator_through_a_split():
    GENERATOR.manual_seed(0)
    check_dropout(SIMULATED)


def test_a_gpus_dropout_keeps_its_odds_through_a_split(device):
    check_dropout(device)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_gpus_clipped_gradient_matches_the_loop(device, dtype):
    model, *args = problem()
    move = lambda x: x.to(device, dtype if x.is_floating_point() else x.dtype)
    clip = batchrules.clipped_grad(loss_of(copy.deepcopy(model).to(device, dtype)), 0.5)
    with batchrules.audit(strict=True):
        got = clip(*pytree.tree_map(move, args))
    # cuDNN rounds the operands of float32 products to 10 bits.
    tolerance = 1e-8 if dtype == torch.float64 else 5e-3
    expected = clipped(model, *args, 0.5)
    got = to_cpu((got.grads, got.norms))
    assert_close(got, expected, atol=tolerance, rtol=tolerance, check_dtype=False)
