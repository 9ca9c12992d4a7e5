import math

import pytest
import torch
from torch.func import jacrev, vmap

from batchrules.testing import assert_vmap_matches_loop


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64)


def ldl_solve(a, b):
    return torch.linalg.ldl_solve(*torch.linalg.ldl_factor(a.detach() + a.detach().mT), b.detach())


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (torch.linalg.lu, [(2, 3, 4)]),
        (lambda a, tau, b: torch.ormqr(a, tau, b), [(3, 3), (3,), (3, 2)]),
        (lambda x: x.triu_(1), [(3, 4)]),
        (ldl_solve, [(2, 3, 3), (3, 2)]),
        (lambda a, b: torch.linalg.tensorsolve(a, b), [(2, 2, 4), (2, 2)]),
        (lambda a, tol: torch.linalg.matrix_rank(a, tol.abs()), [(2, 3, 3), ()]),
        (lambda a: torch.linalg.cond(a, "fro"), [(3, 3)]),
        (lambda x: torch.vander(x, 3), [(4,)]),
        (lambda x: torch.vander((x * 3).int(), increasing=True), [(3,)]),
        (lambda x, a, b: x.addmm_(a, b, beta=2, alpha=3), [(2, 4), (2, 3), (3, 4)]),
        (torch.Tensor.addmv_, [(2,), (2, 3), (3,)]),
        (torch.Tensor.addr_, [(2, 3), (2,), (3,)]),
        (torch.Tensor.addbmm_, [(2, 2), (3, 2, 1), (3, 1, 2)]),
        (torch.Tensor.baddbmm_, [(3, 2, 2), (3, 2, 1), (3, 1, 2)]),
    ],
)
def test_a_matrix_op_matches_the_loop(fn, shapes):
    assert_vmap_matches_loop(fn, *(rand(*shape) for shape in shapes))


def test_ldl_solve_broadcasts_one_matrix_over_many_right_hand_sides():
    a, b = rand(3, 4, 4), rand(3, 5, 4, 2)
    torch.testing.assert_close(vmap(ldl_solve)(a, b), torch.linalg.solve((a + a.mT)[:, None], b))


def test_beta_zero_ignores_what_was_there():
    a, b = rand(3, 2, 2), rand(3, 2, 2)
    actual = vmap(lambda a, b: torch.full_like(a, math.nan).addmm_(a, b, beta=0))(a, b)
    torch.testing.assert_close(actual, a @ b)


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, math.inf])
def test_distances_match_the_loop(p):
    assert_vmap_matches_loop(lambda x, y: torch.cdist(x, y, p), rand(2, 3, 2), rand(4, 2))
    assert_vmap_matches_loop(lambda x: torch.pdist(x, p), rand(4, 2))


@pytest.mark.parametrize("shape", [(0, 2), (1, 2), (3, 0)])
def test_pdist_of_no_pairs_or_no_coordinates_matches_the_loop(shape):
    assert_vmap_matches_loop(lambda x: torch.pdist(x.detach()), rand(*shape))


def test_every_row_of_the_jacobian_of_cdist_is_right():
    x, y = rand(3, 2), rand(4, 2)
    by_differences = lambda x, y: (x[:, None] - y).square().sum(2).sqrt()
    torch.testing.assert_close(
        jacrev(torch.cdist, (0, 1))(x, y), jacrev(by_differences, (0, 1))(x, y)
    )


def test_matrix_rank_of_a_shared_matrix_takes_batched_tolerances():
    matrix, tolerances = torch.tensor([1.0, 2, 3]).diag(), torch.tensor([0.5, 2.5])
    ranks = vmap(lambda atol: torch.linalg.matrix_rank(matrix, atol=atol))(tolerances)
    assert ranks.tolist() == [3, 1]


def lu_solve(a, b):
    return torch.linalg.lu_solve(*torch.linalg.lu_factor(a), b)


def polar_factor(a):
    u, _, vh = torch.linalg.svd(a)
    return u @ vh


CASES = {
    "cdist by products": (
        lambda a, b: torch.cdist(a, b, compute_mode="use_mm_for_euclid_dist"),
        [(2, 4), (2, 3, 4)],
    ),
    "lu_solve": (lu_solve, [(3, 3), (3, 2)]),
    "lu_solve broadcasts": (lu_solve, [(2, 3, 3), (3, 2)]),
    "solve": (torch.linalg.solve, [(3, 3), (3, 2)]),
    "solve for a vector": (torch.linalg.solve, [(3, 3), (3,)]),
    "lu_unpack pivots alone": (
        lambda a: torch.lu_unpack(*torch.linalg.lu_factor(a), unpack_data=False),
        [(3, 3)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_op_whose_stock_rule_fails_in_some_layouts_matches_the_loop(name):
    fn, shapes = CASES[name]
    assert_vmap_matches_loop(fn, *(rand(*shape) for shape in shapes))


def test_pinv_takes_a_batched_tolerance():
    pinv = lambda a, rtol: torch.linalg.pinv(a, rtol=rtol)
    assert_vmap_matches_loop(pinv, rand(2, 3, 4), torch.tensor(1e-6).double())


def test_complex_svd_matches_the_loop():
    assert_vmap_matches_loop(polar_factor, torch.complex(rand(3, 3), rand(3, 3)))


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, math.inf])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_pdist_keeps_a_difference_that_is_nan(p, bad):
    x = rand(2, 4, 3)
    x[0, :2, 2] = bad
    expected = torch.stack([torch.pdist(each, p) for each in x])
    torch.testing.assert_close(vmap(lambda x: torch.pdist(x, p))(x), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (torch.Tensor.addmm_, [(3, 2), (3, 4), (4, 2)]),
        (torch.Tensor.addbmm_, [(3, 2), (2, 3, 4), (2, 4, 2)]),
    ],
)
def test_a_product_of_integers_in_place_truncates_float_factors(op, shapes):
    operands = [torch.randint(9, shape) for shape in shapes]
    assert_vmap_matches_loop(lambda *args: op(*args, beta=2.6, alpha=3.5), *operands)
