import pytest
import torch
from derivative_checks import assert_derivatives, tensor
from torch.func import grad, jacrev, vmap
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce.. is in beta")
INDEX = torch.tensor([0, 0, 0, 0, 1])
# Each row has the start of product 0, its four factors, and the one factor of product 1.
ROWS = torch.tensor(
    [[2.0, 3, 4, 5, 6, 7], [0, 3, 4, 5, 6, 0], [0, 0, 4, 5, 6, 7], [2, 0, 0, 0, 6, 7], [0] * 6]
).double()


@pytest.mark.parametrize("name", ["scatter_reduce", "index_reduce"])
@pytest.mark.parametrize("in_place", ["", "_"])
@pytest.mark.parametrize("include_self", [True, False])
def test_three_derivatives_are_those_of_plain_multiplication(name, in_place, include_self):
    def reduced(x):
        start = torch.stack([x[0], x[0] + 1, x[0]])
        reduce = getattr(start, name + in_place)
        return reduce(0, INDEX, x[1:], "prod", include_self=include_self).sum()

    def multiplied(x):
        first, second = (x[0], x[0] + 1) if include_self else (1, 1)
        return first * x[1] * x[2] * x[3] * x[4] + second * x[5] + x[0]

    for transform in (grad, lambda f: jacrev(grad(f)), lambda f: jacrev(jacrev(grad(f)))):
        expected = torch.stack([transform(multiplied)(row) for row in ROWS])
        assert_close(vmap(transform(reduced))(ROWS), expected)
        assert_close(transform(reduced)(ROWS[2]), expected[2])


PLACES = torch.tensor([0, 0, 1, 0])

# Each case is a function, then the shapes or values of its arguments.
CASES = {
    "scatter prod": (lambda x, y: x.scatter_reduce(0, PLACES, y, "prod"), (3,), (4,)),
    "index mean": (lambda x, y: x.index_reduce(1, PLACES, y, "mean"), (2, 3), (2, 4)),
}


@pytest.mark.parametrize("name", CASES)
def test_forward_mode_and_second_derivatives_equal_finite_differences(name):
    assert_derivatives(*CASES[name])


def test_backward_through_the_gradient_of_a_scattered_product_is_right_at_two_zeros():
    x, index = tensor([0, 0, 2]).requires_grad_(), torch.zeros(3, dtype=torch.long)
    grad(lambda x: tensor([1]).scatter_reduce(0, index, x, "prod").sum())(x)[0].backward()
    assert_close(x.grad, tensor([0, 2, 0]))
