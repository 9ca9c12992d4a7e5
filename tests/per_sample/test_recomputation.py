"""Each reference has no checkpoint: on stock, one under `functional_call` is silently wrong."""

import contextlib
import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from gradient_checks import check, other_params, rand
from torch import nn
from torch.func import functional_call
from torch.nn.utils._named_member_accessor import NamedMemberAccessor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import batchrules
from batchrules import per_sample_grad


@pytest.fixture(params=[False, True], ids=["non-reentrant", "reentrant"])
def run(request):
    return partial(checkpoint, use_reentrant=request.param)


def directly(function, *args):
    return function(*args)


class Net(nn.Module):
    """`run` calls its middle part, which reads a buffer, and a layer that it never calls."""

    def __init__(self, run):
        super().__init__()
        self.run = run
        self.first, self.second, self.third, self.uncalled = (nn.Linear(3, 3) for _ in range(4))
        self.register_buffer("scale", torch.randn(3))
        self.double()

    def middle(self, x):
        x = self.third(self.second(x).tanh() * self.scale)
        return F.linear(x.sin(), self.uncalled.weight).sin()

    def forward(self, x):
        return self.run(self.middle, self.first(x))


def check_against_no_checkpoint(model, loss_fn, params):
    def reference(params, x):
        run, model.run = model.run, directly
        loss = loss_fn(params, x)
        model.run = run
        return loss

    check(loss_fn, params, rand(4, 3), batched=False, reference=reference)


def test_the_gradient_is_at_params_and_not_at_the_modules_own(run):
    model, buffers = Net(run), {"scale": rand(3)}
    fn = lambda params, x: functional_call(model, (params, buffers), x).sum()
    check_against_no_checkpoint(model, fn, other_params(model))


def test_params_may_be_a_part_of_the_model(run):
    model = Net(run)
    fn = lambda params, x: functional_call(model, params, x).sum()
    check_against_no_checkpoint(model, fn, {"second.weight": rand(3, 3)})


def test_the_module_may_get_tensors_computed_from_params(run):
    model = Net(run)
    fn = lambda w, x: functional_call(model, {"second.weight": w.outer(w).tanh()}, x).sum()
    check_against_no_checkpoint(model, fn, rand(3))


def test_params_may_replace_a_plain_attribute(run):
    model = Net(run)
    del model.scale
    model.scale = rand(3)
    fn = lambda params, x: functional_call(model, params, x).sum()
    check_against_no_checkpoint(model, fn, {"scale": rand(3)})


def test_tied_weights_add_their_gradients(run):
    model = Net(run)
    model.third.weight = model.first.weight
    fn = lambda params, x: functional_call(model, params, x).sum()
    check_against_no_checkpoint(model, fn, other_params(model))


def test_one_module_may_run_with_two_sets_of_params_and_its_own(run):
    model = Net(run)

    def fn(params, x):
        hidden = functional_call(model, params[0], x)
        target = model(x).detach()
        hidden = model.run(model.second, hidden)
        return nn.MSELoss()(functional_call(model, params[1], model(hidden)), target)

    check_against_no_checkpoint(model, fn, [other_params(model), other_params(model)])


@pytest.mark.parametrize("is_child", [True, False])
def test_functional_call_may_be_inside_another_module(run, is_child):
    model = Net(run)

    class Loss(nn.Module):
        def forward(self, params, x):
            hidden = functional_call(model, params[0], x)
            return functional_call(model, params[1], model(hidden)).sum()

    loss = Loss()
    loss.child = model if is_child else None
    check_against_no_checkpoint(model, loss, [other_params(model), other_params(model)])


def test_functional_call_may_be_inside_the_checkpoint(run):
    model = Net(directly)

    def fn(run, params, x):
        return run(partial(functional_call, model, params), x * params["first.bias"]).sum()

    params, x = other_params(model), rand(4, 3)
    check(partial(fn, run), params, x, batched=False, reference=partial(fn, directly))


def test_checkpoints_may_nest(run):
    model = Net(lambda function, x: run(partial(run, function), x))
    fn = lambda params, x: functional_call(model, params, x).sum()
    check_against_no_checkpoint(model, fn, other_params(model))


@pytest.mark.parametrize("compiled", ["model", "loss"])
@pytest.mark.parametrize("breaks_graph", [False, True])
def test_the_checkpoint_may_be_in_compiled_code(run, compiled, breaks_graph):
    torch.compiler.reset()
    model = Net(torch.compiler.disable(run) if breaks_graph else run)
    twin = copy.deepcopy(model)
    twin.run = directly
    loss = lambda params, x: functional_call(model, params, x).sum()
    if compiled == "model":
        model.compile(backend="aot_eager")
    else:
        loss = torch.compile(loss, backend="aot_eager")
    fn = lambda params, x: loss(params, torch.from_numpy(x.numpy()))
    reference = lambda params, x: functional_call(twin, params, x).sum()
    check(fn, other_params(model), rand(4, 3), batched=False, reference=reference)


@pytest.mark.parametrize("fails", [False, True])
def test_the_module_is_left_as_it_was(run, fails):
    def fn(params, x):
        hidden = functional_call(model, params, x)
        hidden.register_hook(lambda g: g * (1 / (not fails)))
        return hidden.sum()

    model = Net(run)
    before = model.state_dict(keep_vars=True)
    with (
        batchrules.audit(),
        pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext(),
    ):
        per_sample_grad(fn)({"second.weight": rand(3, 3)}, rand(4, 3))
    after = model.state_dict(keep_vars=True)
    assert all(after[name] is tensor and tensor.grad is None for name, tensor in before.items())
    assert NamedMemberAccessor.swap_tensors_dict.__module__.startswith("torch.")


@pytest.mark.parametrize(("randomness", "masks"), [("different", 6), ("same", 1)])
def test_the_second_pass_repeats_the_dropout_of_the_first(run, randomness, masks):
    def fn(w, x):
        hidden = run(lambda h: F.dropout(h.mT).mT * x, F.dropout(w * x, 0.2))
        return hidden.sum(), hidden

    ones = torch.ones(6, 8, 8)
    with batchrules.audit():
        got, hidden = per_sample_grad(fn, randomness=randomness, has_aux=True)(ones[0], ones)
    assert_close(got, hidden)
    assert len(got.unique(dim=0)) == masks
