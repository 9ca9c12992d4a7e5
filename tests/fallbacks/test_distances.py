import pytest
import torch
import torch.nn.functional as F
from derivative_checks import assert_derivatives, rand
from torch.func import hessian
from torch.testing import assert_close


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, torch.inf])
def test_distances_have_their_derivatives(p):
    assert_derivatives(
        lambda x, y: (torch.cdist(x, y, p), F.pdist(y, p)), rand(2, 3, 2), rand(4, 2)
    )


@pytest.mark.parametrize("mode", ["use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"])
def test_a_points_distance_from_itself_adds_nothing_to_the_hessian(mode):
    x, (i, j) = rand(4, 3), torch.triu_indices(4, 4, 1)
    expected = torch.autograd.functional.hessian(lambda x: 2 * (x[i] - x[j]).norm(dim=1).sum(), x)
    assert_close(hessian(lambda x: torch.cdist(x, x, compute_mode=mode).sum())(x), expected)
