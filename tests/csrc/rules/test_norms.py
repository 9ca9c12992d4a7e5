import pytest
import torch.nn.functional as F
from layer_checks import assert_matches_stock, itself, randn


@pytest.mark.parametrize("in_dims", [(0, None, None), (0, 0, 0)])
def test_group_norm_takes_channels_last_input(in_dims):
    x = randn(3, 2, 5, 5, 4).movedim(-1, 2)
    affine = (randn(4) if dim is None else randn(3, 4) for dim in in_dims[1:])
    norm = lambda x, weight, bias: F.group_norm(x, 2, weight, bias)
    assert_matches_stock(itself, norm, in_dims, x, *affine)
