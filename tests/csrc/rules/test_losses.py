import pytest
import torch.nn.functional as F
from layer_checks import loop, randn
from torch.func import vmap
from torch.testing import assert_close


@pytest.mark.parametrize("loss", [F.huber_loss, F.mse_loss, F.smooth_l1_loss])
@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_a_loss_pairs_every_input_with_every_target(loss, shape):
    xs, targets = randn(2, *shape), randn(3, *shape)
    expected = loop(loop(loss, (None, 0)), (0, None))(xs, targets)
    assert_close(vmap(vmap(loss, (None, 0)), (0, None))(xs, targets), expected)
