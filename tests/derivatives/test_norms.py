from functools import partial

import pytest
import torch
import torch.nn.functional as F
from derivative_checks import assert_tangent_of_constant


@pytest.mark.parametrize("norm", [F.batch_norm, partial(F.instance_norm, use_input_stats=False)])
def test_the_tangent_of_running_statistics_counts(norm):
    x, statistics = torch.randn(4, 3, 2).double(), torch.rand(2, 3).double() + 0.5
    assert_tangent_of_constant(lambda x, s: norm(x, s[0], s[1]), x, statistics)
