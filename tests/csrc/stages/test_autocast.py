import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from layer_checks import OUTER, assert_matches_stock, gradient, itself, loop, randn
from torch.func import functionalize, vmap
from torch.testing import assert_close

PRODUCTS = {
    torch.addbmm: [(3, 5), (2, 3, 4), (2, 4, 5)],
    torch.addmm: [(5,), (3, 4), (4, 5)],
    torch.addmv: [(3,), (3, 4), (4,)],
    torch.addr: [(3, 5), (3,), (5,)],
    torch.baddbmm: [(), (2, 3, 4), (2, 4, 5)],
}


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("in_dims", [(0, 0, 0), (0, None, None), (None, 0, None), (None, None, 0)])
def test_beta_zero_ignores_the_bias(product, in_dims, no_fallback):
    pairs = zip(PRODUCTS[product], in_dims, strict=True)
    bias, a, b = (randn(*shape) if dim is None else randn(2, *shape) for shape, dim in pairs)
    fn = partial(product, beta=0, alpha=2)
    assert_matches_stock(itself, fn, in_dims, bias * math.nan, a, b)
    for outer in OUTER if product is torch.addmm else ():  # the others are stock's
        assert_matches_stock(outer, fn, in_dims, bias, a, b)


@pytest.mark.parametrize("loss", [F.huber_loss, F.mse_loss, F.smooth_l1_loss])
@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_a_loss_pairs_every_input_with_every_target(loss, shape):
    xs, targets = randn(2, *shape), randn(3, *shape)
    expected = loop(loop(loss, (None, 0)), (0, None))(xs, targets)
    assert_close(vmap(vmap(loss, (None, 0)), (0, None))(xs, targets), expected)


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
