import pytest
import torch
from loop_checks import looped
from torch.func import vmap
from torch.testing import assert_close

OPS = {
    "where": lambda x, y: torch.where(x > 0.5, x, y),
    "clamp": lambda x, y: x.clamp(y),
    "clamp on both sides": lambda x, y: x.clamp(y, y + 0.25),
    "lerp": lambda x, y: x.lerp(2 * x, y),
    "addcmul": lambda x, y: x.addcmul(x, y),
    "addcdiv": lambda x, y: x.addcdiv(x, y),
}


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)])
def test_a_batch_of_scalars_is_promoted_as_one_scalar_is(op, shape, in_dims):
    batches = torch.rand(2, *shape), torch.rand(2, dtype=torch.float64)
    args = [x if dim == 0 else x[0] for x, dim in zip(batches, in_dims, strict=True)]
    assert_close(vmap(op, in_dims)(*args), looped(op, in_dims)(*args))
