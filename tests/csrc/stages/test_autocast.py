from functools import partial

import pytest
import torch
import torch.nn.functional as F
from layer_checks import assert_matches_stock, gradient, itself, loop
from torch.func import functionalize, vmap
from torch.testing import assert_close

LABELS = torch.tensor([0, 2, 1])
UNDER_AUTOCAST = {
    "linear": (F.linear, (3, 4), (5, 4), (5,)),
    "conv1d": (F.conv1d, (1, 2, 6), (3, 2, 2), (3,)),
    "outer product": (torch.bmm, (2, 3, 1), (2, 1, 4)),
    "einsum": (partial(torch.einsum, "ij,jk"), (3, 2), (2, 4)),
    "mv": (torch.mv, (3, 4), (4,)),
    "dot": (torch.dot, (4,), (4,)),
    "addmv": (torch.addmv, (3,), (3, 4), (4,)),
    "addbmm_": (lambda x, *ab: x.clone().addbmm_(*ab), (3, 5), (2, 3, 4), (2, 4, 5)),
    "cross_entropy": (lambda x: F.cross_entropy(x, LABELS), (3, 4)),
    "smoothed": (lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1), (3, 4)),
    "nll_loss": (lambda x: F.nll_loss(x, LABELS), (3, 4)),
    "kl_div": (partial(F.kl_div, reduction="sum", log_target=True), (3, 4), (3, 4)),
    "triplet": (F.triplet_margin_loss, (3, 4), (3, 4), (3, 4)),
    "quantile": (lambda x: x.quantile(0.3), (6,)),
    "rfft": (torch.fft.rfft, (8,)),
    "global pooling": (lambda x: F.adaptive_avg_pool3d(x, 1), (1, 2, 3, 3, 3)),
}


@pytest.mark.parametrize("name", UNDER_AUTOCAST)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_the_loops_dtype_and_precision(name, dtype):
    fn, *shapes = UNDER_AUTOCAST[name]
    args = [torch.rand(2, *shape, dtype=dtype) for shape in shapes]
    with torch.autocast("cpu"):
        assert_matches_stock(itself, fn, (0,) * len(args), *args)


@pytest.mark.parametrize("outer", [functionalize, lambda f: gradient(lambda x: f(x).float())])
def test_no_cast_of_a_weight_outlives_its_transform(outer):
    layer, xs = torch.nn.Linear(4, 5), torch.rand(2, 3, 4)
    with torch.autocast("cpu"):
        outer(vmap(layer))(xs)
        loop(layer, (0,))(xs).sum().backward()
        assert torch.is_autocast_cache_enabled()
    assert_close(layer.bias.grad, torch.full((5,), 6.0))
