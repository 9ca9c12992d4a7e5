import pytest
import torch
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
