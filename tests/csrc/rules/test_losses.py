import pytest
import torch
import torch.nn.functional as F
from layer_checks import loop, randn
from torch.func import vmap
from torch.testing import assert_close

from batchrules.testing import assert_vmap_matches_loop


@pytest.mark.parametrize("loss", [F.huber_loss, F.mse_loss, F.smooth_l1_loss])
@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_a_loss_pairs_every_input_with_every_target(loss, shape):
    xs, targets = randn(2, *shape), randn(3, *shape)
    expected = loop(loop(loss, (None, 0)), (0, None))(xs, targets)
    assert_close(vmap(vmap(loss, (None, 0)), (0, None))(xs, targets), expected)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("weight", [None, torch.tensor([0.5, 2, 0, 1], dtype=torch.float64)])
@pytest.mark.parametrize("labels", [[3, 1, 0, 1], 3, 1], ids=["rows", "one", "ignored"])
def test_nll_loss_matches_the_loop(labels, weight, reduction):
    labels = torch.tensor(labels)
    fn = lambda x, y: F.nll_loss(x, y, weight, ignore_index=1, reduction=reduction)
    assert_vmap_matches_loop(fn, randn(*labels.shape, 4), labels)
