import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

from batchrules.testing import assert_vmap_matches_loop


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda x, y: x * y.sum(), [(4,), (2,)]),
        (lambda x: x.view(-1, 2), [(3, 4)]),
        (F.conv1d, [(2, 3, 8), (4, 3, 3)]),
        (lambda x, w: F.group_norm(x, 2, w), [(2, 4, 5), (4,)]),
        (lambda x: F.avg_pool2d(x, 2), [(1, 2, 4, 4)]),
        (torch.fft.rfft, [(2, 6)]),
    ],
)
def test_ops_that_stock_fails_on_an_empty_batch_match_the_loop(fn, shapes):
    assert_vmap_matches_loop(fn, *(torch.randn(shape, dtype=torch.float64) for shape in shapes))


def test_a_shared_weight_gets_a_zero_gradient_from_an_empty_batch():
    def total(weight, xs):
        return vmap(lambda x: (weight / x).sum())(xs).sum()

    weight, xs = torch.randn(3), torch.empty(0)
    assert grad(total)(weight, xs).equal(torch.zeros(3))
    total(weight.requires_grad_(), xs).backward()
    assert weight.grad.equal(torch.zeros(3))


@pytest.mark.parametrize("sizes", [(0, 2), (2, 0), (0, 0)])
def test_either_level_of_a_nested_vmap_may_be_empty(sizes):
    images, weight = torch.randn(*sizes, 1, 3, 8), torch.randn(sizes[0], 4, 3, 3)
    assert vmap(vmap(F.conv1d, (0, None)))(images, weight).shape == (*sizes, 1, 4, 6)


def test_an_empty_batch_leaves_running_statistics_alone():
    mean, var = torch.ones(3), torch.ones(3)
    vmap(lambda x: F.batch_norm(x, mean, var, training=True))(torch.empty(0, 4, 3))
    assert mean.equal(torch.ones(3)) and var.equal(torch.ones(3))


def test_integer_division_needs_no_divisor():
    empty = torch.empty(0, dtype=torch.int32)
    result = vmap(torch.floor_divide)(empty, empty)
    assert (result.shape, result.dtype) == ((0,), torch.int32)


def test_shapes_that_do_not_fit_are_still_an_error():
    with pytest.raises(RuntimeError, match="must match the size"):
        vmap(torch.add)(torch.empty(0, 2), torch.empty(0, 3))
