import pytest
import torch
import torch.nn.functional as F
from derivative_checks import rand
from torch.func import jacfwd, jacrev, jvp
from torch.testing import assert_close

import batchrules


def edit_a_view(x, c):
    y = x * c
    row = y[0]
    y.T[1:].mul_(x.T[1:])
    return y + row


FUNCTIONS = {
    "relu_": lambda x, c: (x * c).relu_(),
    "residual": lambda x, c: (x / c).add_(x.sin()),
    "a view": edit_a_view,
    "with_logits": F.binary_cross_entropy_with_logits,
    "with_logits, of the target": lambda x, c: F.binary_cross_entropy_with_logits(c, x),
    "poisson, of the target": lambda x, c: F.poisson_nll_loss(c, x + 5, full=True),
}


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_nested_jacfwd_through_an_in_place_op(name, order):
    x, c = rand(2, 3), rand(2, 3).sigmoid().requires_grad_()
    forward = reverse = lambda x: (FUNCTIONS[name](x, c) ** 3).sum()
    for _ in range(order):
        forward, reverse = jacfwd(forward), jacrev(reverse)
    with batchrules.disabled():
        expected = reverse(x)
    assert_close(forward(x), expected)


def test_the_tangent_of_a_sign_can_be_edited():
    tangent = lambda x: jvp(lambda x: x.sgn().mul_(x), (x,), (2 * x,))[1]
    x = rand(4, 3)
    assert_close(torch.vmap(tangent)(x), 2 * x.abs())
