import pytest
import torch
import torch.nn.functional as F
from torch.func import linearize
from torch.testing import assert_close


def assigned(x):
    y = torch.zeros(2, 3)
    y[1] = x
    return y.sin()


def through_a_view(x):
    y = 2 * x
    y[:2].mul_(2)
    return y.sin()


EDITS = {
    "a residual": lambda x: (2 * x).add_(x).sin(),
    "an assignment": assigned,
    "a view": through_a_view,
    "one of several results": lambda x: torch.var_mean(x)[0].add_(1).sin(),
    "an edit inside torch's formula": lambda x: F.binary_cross_entropy(x.detach() / 2, x).sin(),
}


@pytest.mark.parametrize("f", EDITS.values(), ids=EDITS)
def test_every_call_gives_the_derivative_of_a_function_that_edits_in_place(f):
    x = torch.rand(3)
    push, jacobian = linearize(f, x)[1], torch.autograd.functional.jacobian(f, x)
    for v in torch.randn(3, 3):
        assert_close(push(v), jacobian @ v)
