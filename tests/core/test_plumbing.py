import pytest
import torch
import torch.nn.functional as F
from loop_checks import looped
from torch.func import vmap
from torch.testing import assert_close

OPS = {
    "a batch rule": torch.special.hermite_polynomial_h,
    "a composite": torch.isclose,
    "a loss": lambda x, y: F.kl_div(x, y, reduction="none"),
}


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
@pytest.mark.parametrize("turn", [torch.detach, torch.t])
def test_a_result_can_be_viewed_though_the_batch_dim_lay_inside_the_example(op, turn):
    x, y = torch.rand(2, 3, 2, 4)
    fn = lambda x, y: turn(op(turn(x), turn(y))).view(-1)
    assert_close(vmap(fn, 1)(x, y), looped(fn, 1)(x, y))


def test_the_batch_dim_does_not_reorder_dims_that_broadcast():
    x, y = torch.rand(4, 1), torch.rand(5, 3)
    fn = lambda x, y: torch.isclose(x, y, atol=0.3).view(-1)
    assert_close(vmap(fn, (None, 1))(x, y), looped(fn, (None, 1))(x, y))


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_a_list_of_batched_numbers_under_grad_gets_stocks_error():
    loss = lambda x: (torch.tensor([x[0], x[1]]) * x).sum()
    with pytest.raises(RuntimeError, match=r"calling \.item\(\) on a Tensor"):
        vmap(torch.func.grad(loss))(torch.rand(3, 2))
