import pytest
import torch
import torch.nn.functional as F
from derivative_checks import assert_derivatives, rand
from torch import nn
from version_marks import HAS_LINEAR_CROSS_ENTROPY


@pytest.mark.skipif(not HAS_LINEAR_CROSS_ENTROPY, reason="this torch lacks it")
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_linear_cross_entropy_in_chunks_has_its_derivatives(reduction):
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=2)
    labels, classes = torch.tensor([1, -100, 3]), rand(4).abs()

    def loss(x, weight):
        return F.linear_cross_entropy(
            x, weight, labels, weight=classes, reduction=reduction, options=options
        )

    assert_derivatives(loss, rand(3, 2), rand(4, 2))
