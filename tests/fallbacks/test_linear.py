from functools import partial

import pytest
import torch
import torch.nn.functional as F
from layer_checks import assert_matches_stock, gradient, randn

from batchrules.testing import assert_vmap_matches_loop


@pytest.mark.parametrize("bias_shape", [(5,), (1,), (2, 5)])
def test_addmm_matches_the_loop(bias_shape):
    scaled = partial(torch.addmm, beta=0.5, alpha=2)
    assert_vmap_matches_loop(scaled, randn(*bias_shape), randn(2, 4), randn(4, 5))


def test_a_linear_layer_matches_the_loop_under_autocast():
    args = torch.randn(3, 2, 4), torch.randn(5, 4), torch.randn(5)
    with torch.autocast("cpu"):
        assert_matches_stock(gradient, F.linear, (0, None, None), *args, atol=0.05, rtol=0.05)
