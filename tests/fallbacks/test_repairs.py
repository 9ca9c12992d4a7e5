import pytest
import torch
from torch.func import grad, vmap

from batchrules.testing import assert_vmap_matches_loop

T = torch.tensor


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("fill", [torch.index_fill, torch.Tensor.index_fill_])
@pytest.mark.parametrize("value", [2.5, rand()], ids=["number", "tensor"])
@pytest.mark.parametrize(
    ("shape", "dim", "index"),
    [((2, 4, 3), 1, T([3, -4, 1, 3])), ((2, 4), -1, T(2)), ((), 0, T([0])), ((3,), 0, T([]))],
)
def test_index_fill_matches_the_loop(fill, value, shape, dim, index):
    assert_vmap_matches_loop(fill, rand(*shape), dim, index.long(), value)


def test_index_fill_out_of_range_reaches_no_other_example():
    xs = torch.zeros(2, 3)
    with pytest.raises(IndexError, match=r"index\[0\] of example 0 is 3"):
        vmap(lambda x, index: x.index_fill_(0, index, 1.0))(xs, T([[3], [0]]))
    assert not xs.any()


def lu_solve(a, b):
    return torch.linalg.lu_solve(*torch.linalg.lu_factor(a), b)


def polar_factor(a):
    u, _, vh = torch.linalg.svd(a)
    return u @ vh


CASES = {
    "block_diag": (torch.block_diag, rand(2, 3), rand(2), rand()),
    "block_diag promotes": (torch.block_diag, rand(2, 1).float(), rand(), T([1, 2])),
    "cdist by products": (
        lambda a, b: torch.cdist(a, b, compute_mode="use_mm_for_euclid_dist"),
        rand(2, 4),
        rand(2, 3, 4),
    ),
    "lu_solve": (lu_solve, rand(3, 3), rand(3, 2)),
    "lu_solve broadcasts": (lu_solve, rand(2, 3, 3), rand(3, 2)),
    "solve": (torch.linalg.solve, rand(3, 3), rand(3, 2)),
    "solve for a vector": (torch.linalg.solve, rand(3, 3), rand(3)),
    "lu_unpack pivots alone": (
        lambda a: torch.lu_unpack(*torch.linalg.lu_factor(a), unpack_data=False),
        rand(3, 3),
    ),
    "pinv": (lambda a, rtol: torch.linalg.pinv(a, rtol=rtol), rand(2, 3, 4), T(1e-6).double()),
    "prelu": (torch.prelu, rand(2, 3, 4), rand(3)),
    "prelu of a scalar": (torch.prelu, -rand().abs(), rand()),
    "complex svd": (polar_factor, torch.complex(rand(3, 3), rand(3, 3))),
    "linspace": (lambda *ends: torch.linspace(*ends, 7, dtype=torch.float64), rand(), T(50)),
    "logspace": (lambda end: torch.logspace(-1, end, 7, 3.0, dtype=torch.float64), rand()),
}


@pytest.mark.filterwarnings("ignore:An output with one or more elements")  # stock's prelu
@pytest.mark.parametrize("name", CASES)
def test_it_matches_the_loop(name):
    assert_vmap_matches_loop(*CASES[name])


def test_a_repeated_index_counts_once_in_the_gradient_of_the_fill_value():
    fn = grad(lambda value, index: torch.zeros(3).index_fill(0, index, value).sum())
    assert vmap(fn)(torch.ones(2), T([[1, 1], [0, 2]])).tolist() == [1, 2]


def test_changing_strides_in_place_is_an_error():
    with pytest.raises(RuntimeError, match="Use as_strided"):
        vmap(lambda x: x.as_strided_((2,), (2,)))(torch.zeros(2, 4))
