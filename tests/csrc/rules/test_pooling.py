import pytest
import torch.nn.functional as F
from layer_checks import randn

from batchrules.testing import assert_vmap_matches_loop


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_global_average_pooling_takes_channels_last_input(dims):
    pool = getattr(F, f"adaptive_avg_pool{dims}d")
    assert_vmap_matches_loop(lambda x: pool(x.movedim(-1, 1), 1), randn(2, *[3] * dims, 4))
