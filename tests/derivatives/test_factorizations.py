from functools import partial

import pytest
import torch
from derivative_checks import assert_derivatives, rand


def factor(*shape):
    return rand(*shape) + 4 * torch.eye(shape[-1])


@pytest.mark.parametrize("shape", [(3,), (3, 3), (3, 2), (3, 3, 3)])
def test_solve_has_its_derivatives(shape):
    assert_derivatives(torch.linalg.solve, factor(3, 3, 3), rand(*shape), third=True)


@pytest.mark.parametrize(
    "solve",
    [
        lambda a, b: torch.cholesky_solve(b, a.tril()),
        lambda a, b: torch.triangular_solve(b, a).solution,
        lambda a, b: torch.triangular_solve(b, a, False, True, True).solution,
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=True),
        lambda a, b: torch.linalg.lu_solve(*torch.linalg.lu_factor(a), b),
    ],
)
@pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")
def test_a_right_hand_side_that_broadcasts_is_not_taken_for_vectors(solve):
    assert_derivatives(solve, factor(3, 3, 3), rand(3, 3))


@pytest.mark.parametrize("upper", [False, True])
def test_cholesky_inverse_has_its_derivatives(upper):
    triangle = torch.triu if upper else torch.tril
    assert_derivatives(lambda a: torch.cholesky_inverse(triangle(a), upper), factor(3, 3))


@pytest.mark.parametrize("dtype", [torch.double, torch.cdouble])
def test_householder_reflections_have_their_derivatives(dtype):
    a, tau, x = rand(4, 3, dtype=dtype), rand(3, dtype=dtype), rand(4, 4, dtype=dtype)
    assert_derivatives(torch.linalg.householder_product, a, tau)
    for left, transpose in [(True, True), (False, True), (False, False)]:
        assert_derivatives(partial(torch.ormqr, left=left, transpose=transpose), a, tau, x)


@pytest.mark.parametrize("shape", [(3, 3), (4, 2), (2, 3)])
@pytest.mark.parametrize("norm", [torch.linalg.matrix_norm, torch.linalg.norm, torch.norm])
def test_the_nuclear_norm_has_its_derivatives_where_singular_values_repeat(norm, shape):
    assert_derivatives(lambda a: norm(a, "nuc"), 2 * torch.eye(*shape).double(), third=True)


@pytest.mark.parametrize("keepdim", [False, True])
def test_the_nuclear_norm_has_its_derivatives_where_singular_values_differ(keepdim):
    norm = partial(torch.linalg.matrix_norm, ord="nuc", dim=(2, 0), keepdim=keepdim)
    assert_derivatives(norm, rand(3, 2, 4))
