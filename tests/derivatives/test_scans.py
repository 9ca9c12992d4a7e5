import pytest
import torch
from derivative_checks import assert_derivatives, rand, tensor
from torch.func import hessian, jacfwd, jacrev
from torch.testing import assert_close


@pytest.mark.parametrize(
    "values", [[1.5, 0, 2, -3], [1.5, 1e-9, 2], [1.5, 1e-4, -2], [0, 2, 0, 3, 1], [2.0], 3.0]
)
@pytest.mark.parametrize(
    "fn", [lambda x: x.cumprod(0), lambda x: x.clone().cumprod_(-1), torch.prod]
)
def test_products_have_their_derivatives_at_zeros(fn, values):
    assert_derivatives(lambda x: (fn(x), x.sin()), tensor(values))


@pytest.mark.parametrize(
    "values",
    [
        [1, -2, 3],
        [0, 6.5, 1],
        [0, 20, 1],
        [900, 901, 899],
        [-40, -39, 5, 6],
        [900, -900, 901, 0, 0],
        [1.0],
        2.0,
    ],
)
def test_logcumsumexp_has_its_derivatives_where_scores_are_far_apart(values):
    assert_derivatives(lambda x: x.logcumsumexp(0), tensor(values), third=True)


def test_logcumsumexp_ignores_masked_scores_and_unused_results():
    mask = tensor([-torch.inf, 0, -torch.inf, 0, 0])
    x = rand(5)
    expected = hessian(lambda x: x[[1, 3]].logsumexp(0))(x)
    for outer in (jacfwd, jacrev):
        for inner in (jacfwd, jacrev):
            assert_close(outer(inner(lambda x: (x + mask).logcumsumexp(0)[3]))(x), expected)


def test_a_nan_leaves_the_tangents_of_logcumsumexp_before_it_alone():
    x = tensor([1, 2, torch.nan])
    slopes = torch.func.jvp(lambda x: x.logcumsumexp(0), (x,), (torch.ones_like(x),))[1]
    assert_close(slopes[:2], tensor([1, 1]))
