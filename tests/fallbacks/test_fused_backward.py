from functools import partial

import pytest
import torch
import torch.nn.functional as F
from layer_checks import OUTER, assert_matches_stock, backward, gradient, itself, randn
from torch.autograd.functional import jacobian
from torch.func import grad, jacrev, vjp, vmap
from torch.testing import assert_close

import batchrules
from batchrules.testing import assert_vmap_matches_loop

LAYERS = {
    "silu": F.silu,
    "silu_": lambda x: F.silu(2 * x, inplace=True),
    "mish": F.mish,
    "mish_": lambda x: F.mish(2 * x, inplace=True),
    "native_group_norm": partial(F.group_norm, num_groups=2),
}
pytestmark = pytest.mark.parametrize("name", LAYERS)


def test_layer_matches_the_loop(name):
    assert_vmap_matches_loop(LAYERS[name], randn(2, 4, 3))


def test_per_sample_gradients_use_the_fused_kernel(name):
    with torch.autograd.profiler.profile() as profile:
        vmap(gradient(LAYERS[name]))(randn(3, 2, 4, 3))
    assert f"aten::{name.strip('_')}_backward" in {event.name for event in profile.function_events}


@pytest.mark.parametrize("outer", OUTER)
def test_an_outer_derivative_sees_the_backward_pass(name, outer):
    assert_matches_stock(outer, gradient(LAYERS[name]), (0,), randn(3, 2, 4, 3))


def test_a_later_weight_that_autograd_tracks_sees_the_backward_pass(name):
    def fn(weight, x):
        return grad(lambda x: (LAYERS[name](x) * weight).sin().sum())(x)

    assert_matches_stock(backward, fn, (None, 0), randn(3), randn(3, 2, 4, 3))


def test_a_penalty_on_an_inner_gradient_keeps_its_graph(name):
    def penalty(x):
        return torch.autograd.grad(LAYERS[name](x).sin().sum(), x, create_graph=True)[0]

    assert_matches_stock(itself, gradient(penalty), (0,), randn(3, 2, 4, 3))


def test_a_pullback_is_differentiable_in_its_cotangent(name):
    x = randn(2, 4, 3)
    cotangents = randn(3, *LAYERS[name](x).shape)
    for outer in OUTER:
        pull = lambda cotangent: vjp(LAYERS[name], x)[1](cotangent)[0]
        with batchrules.disabled():
            expected = torch.stack([outer(pull)(each) for each in cotangents])
        pullback = vjp(LAYERS[name], x)[1]
        assert_close(outer(vmap(lambda c, pullback=pullback: pullback(c)[0]))(cotangents), expected)


def test_a_function_of_torch_autograd_keeps_the_graph_that_it_asks_for(name):
    slope = partial(jacobian, lambda t: LAYERS[name](t * x).sin().sum(), create_graph=True)
    x = randn(2, 4, 3)
    assert_matches_stock(itself, grad(slope), (0,), randn(3))


@pytest.mark.parametrize("layer_first", [False, True])
def test_a_branch_beside_the_layer_still_records(name, layer_first):
    """Only that branch depends on the tracked weight, and the two gradients meet in a sum."""

    def fn(weight, x):
        branches = [lambda x: (x * weight).sin(), LAYERS[name]][:: -1 if layer_first else 1]
        return grad(lambda x: sum(branch(x).sum() for branch in branches))(x)

    assert_matches_stock(backward, fn, (None, 0), randn(3), randn(3, 2, 4, 3))
    assert torch.is_grad_enabled()


def test_a_users_hook_on_the_node_still_records(name):
    def hooked(weight, x):
        y = LAYERS[name](x)
        y.grad_fn.register_prehook(lambda grads: (grads[0] * weight, *grads[1:]))
        return y.sin().sum()

    assert_matches_stock(backward, grad(hooked, 1), (None, 0), randn(3), randn(3, 2, 4, 3))


def test_channels_last_input_works(name):
    x = randn(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    with batchrules.disabled():
        expected = jacrev(LAYERS[name])(x)
    assert_close(jacrev(LAYERS[name])(x), expected)
