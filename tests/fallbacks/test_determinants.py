import pytest
import torch
from derivative_checks import assert_derivatives, rand
from torch.func import grad, jacfwd, jacrev
from torch.testing import assert_close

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
