from functools import partial

import pytest
import torch
import torch.nn.functional as F
from derivative_checks import assert_derivatives, assert_tangent_of_constant, rand, tensor
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jvp
from torch.testing import assert_close

import batchrules
from batchrules._core import listeners


@pytest.mark.parametrize("norm", [F.batch_norm, partial(F.instance_norm, use_input_stats=False)])
def test_the_tangent_of_running_statistics_counts(norm):
    x, statistics = torch.randn(4, 3, 2).double(), torch.rand(2, 3).double() + 0.5
    assert_tangent_of_constant(lambda x, s: norm(x, s[0], s[1]), x, statistics)


SIGNS = tensor([1, -1, 1])

# Each case is a function, then the shapes or values of its arguments.
CASES = {
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (2, 3), w, b), (2, 2, 3), (2, 3), (2, 3)),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), (4, 2), (2,), (2,)),
    "batch_norm in eval": (lambda x, w: F.batch_norm(x, SIGNS, SIGNS + 2, w), (2, 3, 2), (3,)),
    "instance_norm": (F.instance_norm, (2, 2, 4)),
    "group_norm": (lambda x, w: F.group_norm(x, 2, w), (2, 4, 3), (4,)),
    "rms_norm": (lambda x, w: F.rms_norm(x, (3,), w), (2, 3), (3,)),
    "weight_norm": (torch._weight_norm, (2, 3), (2, 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_forward_mode_and_second_derivatives_equal_finite_differences(name):
    assert_derivatives(*CASES[name], third=name.endswith("_norm"))


@pytest.mark.parametrize("tangent_by", ["jvp", "jacfwd", "dual_level"])
def test_a_model_with_layer_norm_trains_through_its_tangent(tangent_by):
    x, v, w = rand(3), rand(3), rand(4, 3).requires_grad_()

    def loss(norm, w):
        model = lambda x: norm(w @ x, (4,)).tanh()
        if tangent_by == "dual_level":
            with forward_ad.dual_level():
                return (
                    forward_ad.unpack_dual(model(forward_ad.make_dual(x, v))).tangent.square().sum()
                )
        tangent = jvp(model, (x,), (v,))[1] if tangent_by == "jvp" else jacfwd(model)(x) @ v
        return tangent.square().sum()

    by_hand = lambda h, _: (h - h.mean()) / (h.var(correction=0) + 1e-5).sqrt()
    expected = torch.autograd.grad(loss(by_hand, w), w)[0]
    assert_close(grad(lambda w: loss(F.layer_norm, w))(w.detach()), expected)
    if tangent_by != "dual_level":  # outside transforms, torch's formula stays
        assert_close(torch.autograd.grad(loss(F.layer_norm, w), w)[0], expected)


def test_a_first_derivative_of_layer_norm_dispatches_the_ops_that_stock_does():
    def ops():
        seen, x, fn = [], torch.ones(4), lambda x: F.layer_norm(x, (4,)).sum()
        with listeners.ops(seen.append):
            grad(fn)(x), jvp(fn, (x,), (x,))
        return seen

    ops()  # torch's lazy imports
    with batchrules.disabled():
        expected = ops()
    assert set(ops()) == set(expected)
