from functools import partial

import pytest
import torch
import torch.nn.functional as F
from layer_checks import assert_matches_stock, backward, gradient, itself, rand, randn, tangent
from torch import tensor
from torch.func import grad, vmap

from batchrules.testing import assert_vmap_matches_loop


def weighted_multi_margin(x, target, weight, reduction):
    return F.multi_margin_loss(x, target, p=2, margin=0.7, weight=weight, reduction=reduction)


LABELS = tensor([[3, 0, -1, 1], [2, 2, 1, -1]])
SMOOTHED = partial(F.cross_entropy, label_smoothing=0.2, ignore_index=1)
LOSSES = {
    "soft_margin": lambda: (F.soft_margin_loss, randn(2, 4), randn(2, 4).sign()),
    "soft_margin_broadcast": lambda: (F.soft_margin_loss, randn(2, 4), randn(4)),
    "soft_margin_scalar": lambda: (F.soft_margin_loss, randn(), randn()),
    "multi_margin": lambda: (weighted_multi_margin, randn(2, 4), tensor([3, 1]), rand(4)),
    "multi_margin_vector": lambda: (F.multi_margin_loss, randn(4), tensor(2)),
    "multi_margin_one_target": lambda: (F.multi_margin_loss, randn(4), tensor([2])),
    "multilabel_margin": lambda: (F.multilabel_margin_loss, randn(2, 4), LABELS),
    "multilabel_margin_vector": lambda: (F.multilabel_margin_loss, randn(4), LABELS[0]),
    "kl_div": lambda: (partial(F.kl_div, log_target=True), randn(2, 4), randn(2, 4)),
    "ranking": lambda: (F.margin_ranking_loss, randn(4), randn(4), tensor([1, -1, -1, 1])),
    "triplet": lambda: (partial(F.triplet_margin_loss, swap=True), *randn(3, 2, 4)),
    "gaussian": lambda: (F.gaussian_nll_loss, randn(2, 4), randn(2, 4), rand(2)),
    "smoothed": lambda: (SMOOTHED, randn(4, 3), tensor([0, 1, 2, 2])),
    "smoothed_weighted": lambda: (SMOOTHED, randn(2, 3, 2), tensor([[0, 1], [2, 2]]), rand(3)),
}


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("name", [name for name in LOSSES if name != "gaussian"])
def test_loss_matches_the_loop(name, reduction):
    loss, *args = LOSSES[name]()
    assert_vmap_matches_loop(partial(loss, reduction=reduction), *args)


@pytest.mark.parametrize("outer", [itself, gradient, backward])
@pytest.mark.parametrize("name", LOSSES)
def test_summed_loss_matches_the_loop_from_outside_the_vmap(name, outer, no_fallback):
    loss, x, *rest = LOSSES[name]()
    rest = [torch.stack([each, each.flip(0) if each.dim() else each]) for each in rest]
    in_dims = (0,) * (1 + len(rest))
    summed = partial(loss, reduction="sum")
    assert_matches_stock(outer, summed, in_dims, randn(2, *x.shape), *rest)


def test_a_bad_label_is_named_with_its_example():
    with pytest.raises(IndexError, match=r"target\[0\] of example 1 is 4, but .* \[0, 4\)"):
        vmap(F.multi_margin_loss)(randn(2, 2, 4), tensor([[0, 1], [4, 2]]))
    with pytest.raises(IndexError, match=r"target\[2\] of example 0 is -2"):
        vmap(F.multilabel_margin_loss)(randn(2, 3), tensor([[0, 1, -2], [0, 1, 2]]))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_target_of_the_wrong_shape_gets_stocks_error():
    with pytest.raises(RuntimeError, match="target size"):
        vmap(F.multi_margin_loss)(randn(2, 2, 4), torch.zeros(2, 3, dtype=torch.long))


@pytest.mark.parametrize("in_dims", [(0, 0, 0), (None, None, 0), (0, None, None)])
@pytest.mark.parametrize("inner", [itself, gradient, tangent])
def test_gaussian_nll_loss_matches_the_loop(inner, in_dims, no_fallback):
    def loss(variance, x, target):
        return F.gaussian_nll_loss(x, target, variance, full=True, eps=0.3, reduction="none")

    args = [each if dim == 0 else each[0] for each, dim in zip(rand(3, 4, 2), in_dims, strict=True)]
    assert_matches_stock(itself, inner(loss), in_dims, *args)


def test_a_negative_variance_in_any_example_is_refused():
    ones = torch.ones(2, 2)
    for loss in (F.gaussian_nll_loss, grad(F.gaussian_nll_loss)):
        with pytest.raises(ValueError, match="negative"):
            vmap(loss)(ones, ones, tensor([[-1.0, 1.0], [1.0, -1.0]]))
        with pytest.raises(RuntimeError, match="False in example 0, True in example 1"):
            vmap(loss)(ones, ones, tensor([[1.0, 1.0], [1.0, -1.0]]))


def test_smoothed_cross_entropy_runs_in_float32_under_autocast():
    scores, labels = torch.randn(2, 4, 3).bfloat16(), torch.randint(3, (2, 4))
    with torch.autocast("cpu"):
        assert_matches_stock(itself, SMOOTHED, (None, 0), scores[0], labels)
