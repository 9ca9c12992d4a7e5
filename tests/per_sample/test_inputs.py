import random
import warnings
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from types import MappingProxyType

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gradient_checks import rand
from torch import nn
from torch.func import functional_call, grad
from torch.testing import assert_close
from transformers import BatchEncoding, BatchFeature

import batchrules
from batchrules import clipped_grad, per_sample_grad

routes = pytest.mark.parametrize("batched", [True, False], ids=["batched", "looped"])


class AttributeDict(dict):
    def __init__(self, items):
        super().__init__(items)
        self.__dict__ = self


class FrozenDict(dict):
    def __setitem__(self, key, value):
        raise TypeError("it is frozen")


def gradients(read, batch, batched):
    """The result should be the stack of what `read` finds in each example."""

    def fn(w, example):
        x = read(example)
        return (w * (x if batched else torch.from_numpy(x.numpy()))).sum()

    with batchrules.audit(strict=batched):
        return per_sample_grad(fn, 3)(rand(3), batch)


@routes
@pytest.mark.parametrize(
    "kind",
    [
        BatchEncoding,
        BatchFeature,
        UserDict,
        OrderedDict,
        MappingProxyType,
        FrozenDict,
        lambda items: defaultdict(list, items),
    ],
)
def test_any_mapping_is_a_batch_and_is_left_as_it_was(kind, batched):
    x, y = rand(5, 3), rand(5)
    batch = kind({"x": x, "y": y})
    assert_close(gradients(lambda e: (lambda x, y: x * y)(**e), batch, batched), x * y[:, None])
    assert batch["x"] is x


@routes
@pytest.mark.parametrize("kind", [BatchEncoding, BatchFeature, AttributeDict])
def test_an_attribute_gives_one_examples_item(kind, batched):
    x = rand(5, 3)
    batch = kind({"x": x})
    assert_close(gradients(lambda example: example.x, batch, batched), x)
    assert batch.x is x


@routes
def test_mappings_may_nest_in_each_other_and_in_tuples(batched):
    x = rand(5, 3)
    batch = namedtuple("Pair", "text label")(UserDict(inner=[BatchEncoding({"x": x})]), rand(5))
    assert_close(gradients(lambda example: example.text["inner"][0].x, batch, batched), x)


@routes
def test_loss_fn_may_pop_an_item(batched):
    x = rand(5, 3)
    batch = BatchEncoding({"x": x})
    assert_close(gradients(lambda example: example.pop("x"), batch, batched), x)
    assert "x" in batch


@pytest.mark.parametrize(
    ("items", "error", "message"),
    [
        ({"ids": [[1, 2], [3, 4]]}, TypeError, r"batch\[0\]\['ids'\]\[0\]\[0\] is of type int"),
        ({"x": rand(2), "y": rand(3)}, ValueError, r"batch\[0\]\['y'\] has 3 examples"),
        ({}, TypeError, "no batch"),
    ],
)
def test_a_bad_item_of_a_mapping_is_named(items, error, message):
    with pytest.raises(error, match=message):
        clipped_grad(lambda w, example: w.sum(), 1.0)(rand(3), BatchEncoding(items))


@pytest.fixture(params=[per_sample_grad, lambda f, *a, **k: clipped_grad(f, 1.0, *a, **k)])
def warnings_of(request):
    """Collects the messages from two calls of two chunks each, with a new wrapper for each call."""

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
    assert f"test_inputs.py:{looping.__code__.co_firstlineno} (.numpy()" in message
    assert not warnings_of(lambda w, x: w.sum() if x[0] > 0 else w.prod(), torch.ones(3))
