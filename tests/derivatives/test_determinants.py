import pytest
import torch
from derivative_checks import assert_derivatives, rand
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

import batchrules

MATRICES = {
    "regular": lambda: rand(3, 3),
    "complex": lambda: rand(2, 3, 3, dtype=torch.cdouble),
    "a multiple of the identity": lambda: 2 * torch.eye(3).double(),
    "a permutation": lambda: torch.eye(3).double().roll(1, 0).flip(1),
    "rank 2": lambda: rand(3, 2) @ rand(2, 3),
    "rank 1": lambda: torch.ones(3, 3).double(),
    "zeros": lambda: torch.zeros(2, 2).double(),
    "complex and singular": lambda: rand(3, 1, dtype=torch.cdouble) * rand(3, dtype=torch.cdouble),
    "a batch with one singular": lambda: torch.stack([rand(3, 3), torch.ones(3, 3).double()]),
}


@pytest.mark.parametrize("name", MATRICES)
def test_det_has_its_derivatives_at_any_matrix(name):
    a = MATRICES[name]()
    directions = torch.randn(2, *a.shape, dtype=a.dtype)

    def by_cofactors(a):
        if a.shape[-1] == 2:
            return a[..., 0, 0] * a[..., 1, 1] - a[..., 0, 1] * a[..., 1, 0]
        return (torch.linalg.cross(a[..., 0, :], a[..., 1, :]) * a[..., 2, :]).sum(-1)

    def on_plane(det):
        return lambda t: (det(a + t[0] * directions[0] + t[1] * directions[1]) * (1 + 2j)).real

    origin = torch.zeros(2).double()
    fwd, rev = jacfwd, jacrev
    for jacs in [(fwd,), (fwd, fwd), (fwd, rev), (rev, fwd), (rev, rev), (rev, fwd, rev)]:
        actual, expected = on_plane(torch.linalg.det), on_plane(by_cofactors)
        for jac in jacs:
            actual, expected = jac(actual), jac(expected)
        assert_close(actual(origin), expected(origin))


@pytest.mark.parametrize("dtype", [torch.double, torch.cdouble])
def test_slogdet_has_its_derivatives(dtype):
    assert_derivatives(lambda a: tuple(a.slogdet()), rand(2, 3, 3, dtype=dtype), third=True)


def test_plain_autograd_differentiates_the_gradient_of_det_at_the_identity():
    a = torch.eye(3).double().requires_grad_()
    grad(torch.det)(a).trace().backward()
    assert_close(a.grad, 2 * a.detach())


@pytest.mark.parametrize(
    "fn", [torch.det, torch.logdet, lambda a: torch.linalg.solve(a, a[0]).sum()]
)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_batch_of_hessians_is_right_under_no_grad(fn, transposed):
    matrices = rand(3, 3, 2) + 4 * torch.eye(3)[..., None]
    matrices = matrices.transpose(0, 1) if transposed else matrices
    with batchrules.disabled():
        expected = [torch.autograd.functional.hessian(fn, a) for a in matrices.unbind(2)]
    with torch.no_grad():
        actual = vmap(hessian(fn), 2)(matrices)
        assert not torch.is_grad_enabled()
    assert_close(actual, torch.stack(expected))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_lone_tangent_of_det_is_right_where_only_rounding_keeps_it_from_zero(rank):
    a = rand(20, 4, rank) @ rand(20, rank, 4)
    steps = rand(20, 4, 4)
    expected = (torch.det(a + 1e-6 * steps) - torch.det(a - 1e-6 * steps)) / 2e-6
    for one, step, slope in zip(a, steps, expected, strict=True):
        assert_close(jvp(torch.det, (one,), (step,))[1], slope)
