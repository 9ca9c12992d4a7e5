import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad

import batchrules
from batchrules import clipped_grad, per_sample_grad


@pytest.fixture(params=[per_sample_grad, lambda f, *a, **k: clipped_grad(f, 1.0, *a, **k)])
def warnings_of(request):
    """The messages from two calls of two chunks each, with a new wrapper for each call."""

    def run(loss_fn, params, **options):
        x = torch.tensor([1.0, -1, 2, -2] * 2)[:, None] * torch.ones(3)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                request.param(loss_fn, 4, **options)(params, x)
        assert all(each.filename == __file__ for each in caught)
        return [str(each.message) for each in caught]

    return run


@pytest.fixture
def model():
    return nn.Linear(3, 2)


@pytest.fixture
def loss_fn(model):
    return lambda params, x: functional_call(model, params, x).sum()


def test_frozen_parameters_among_trainable_ones_warn_once(warnings_of, model, loss_fn):
    model.bias.requires_grad_(False)
    (message,) = warnings_of(loss_fn, dict(model.named_parameters()))
    assert "frozen ones, such as params['bias']" in message
    assert "if p.requires_grad" in message


def test_params_that_are_all_trainable_or_all_detached_do_not_warn(warnings_of, model, loss_fn):
    assert not warnings_of(loss_fn, dict(model.named_parameters()))
    assert not warnings_of(loss_fn, model.state_dict())
    model.bias.requires_grad_(False)
    assert not warnings_of(loss_fn, {"weight": model.weight})


@pytest.mark.filterwarnings("error")
def test_an_enclosing_grad_of_some_params_does_not_make_the_others_frozen(model, loss_fn):
    fn = per_sample_grad(lambda params, x: loss_fn(params, x).square())
    params, x = model.state_dict(), torch.randn(4, 3)
    assert grad(lambda bias: fn(params | {"bias": bias}, x)["weight"].sum())(params["bias"]).all()


@pytest.mark.parametrize("hook", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_gradient_hook_on_a_parameter_warns_once(warnings_of, model, loss_fn, hook):
    fired = []
    getattr(model.bias, hook)(fired.append)
    (message,) = warnings_of(loss_fn, dict(model.named_parameters()))
    assert "params['bias'] has a gradient hook, which will not fire" in message
    assert not fired


def test_a_removed_hook_or_one_that_fires_does_not_warn(warnings_of, model, loss_fn):
    def fn(params, x):
        params["bias"].register_hook(torch.neg)
        return loss_fn(params, x)

    model.bias.register_hook(torch.neg).remove()
    assert not warnings_of(fn, dict(model.named_parameters()))


@pytest.mark.parametrize("batched", [True, False], ids=["batched", "looped"])
def test_a_loss_that_never_reads_params_warns_once(warnings_of, model, batched):
    fn = lambda params, x: model(x if batched else torch.from_numpy(x.numpy())).sum()
    with batchrules.audit(strict=batched):
        (message,) = warnings_of(fn, dict(model.named_parameters()))
    assert "no example's loss depends on params" in message
    assert "functional_call" in message


@pytest.mark.parametrize("batched", [True, False], ids=["batched", "looped"])
def test_a_zero_gradient_or_one_branch_without_params_does_not_warn(warnings_of, batched):
    def fn(w, x):
        return (w * 0).sum() if (x if batched else x.numpy())[0] > 0 else x.sum()

    with batchrules.audit(strict=batched):
        assert not warnings_of(fn, torch.ones(3))


@pytest.mark.parametrize("draw", [np.random.rand, random.random], ids=["numpy", "random"])
def test_draws_that_the_examples_share_warn_once(warnings_of, draw):
    fn = lambda w, x: (w * x).sum() * draw()
    (message,) = warnings_of(fn, torch.ones(3), randomness="different")
    assert "share those draws" in message


def test_draws_that_are_as_asked_for_do_not_warn(warnings_of):
    w = torch.ones(3)
    assert not warnings_of(lambda w, x: F.dropout(w * x).sum(), w, randomness="different")
    assert not warnings_of(lambda w, x: (w * x).sum() * random.random(), w, randomness="same")
    with batchrules.audit():
        looping = lambda w, x: w.sum() * random.random() * x.numpy()[0]
        assert not warnings_of(looping, w, randomness="different")


def test_a_loop_warns_once_with_its_line_and_a_split_does_not(warnings_of):
    looping = lambda w, x: w.sum() * x.numpy()[0]
    (message,) = warnings_of(looping, torch.ones(3))
    assert f"test_advice.py:{looping.__code__.co_firstlineno} (.numpy()" in message
    assert not warnings_of(lambda w, x: w.sum() if x[0] > 0 else w.prod(), torch.ones(3))
