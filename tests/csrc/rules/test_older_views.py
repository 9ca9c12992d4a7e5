import pytest
import torch
from derivative_checks import rand
from torch.testing import assert_close


@pytest.mark.parametrize("view", [lambda g: g[..., :3], torch.detach, torch._neg_view])
def test_a_vectorized_jacobian_runs_a_backward_that_takes_a_whole_view(view):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, g: 2 * view(g))

    jacobian, x = torch.autograd.functional.jacobian, rand(2, 3)
    assert_close(jacobian(Double.apply, x, vectorize=True), jacobian(Double.apply, x))
