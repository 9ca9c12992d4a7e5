from functools import partial

import pytest
import torch
import torch.nn.functional as F
from derivative_checks import assert_derivatives, assert_tangent_of_constant, tensor
from torch.func import vmap

# Each takes scores (4, 3) and weights (3,).
_LABELS, _PROBS = torch.tensor([2, -100, 0, 2]), torch.rand(4, 3, dtype=torch.float64)
WEIGHTED = {
    "nll": lambda x, w: F.nll_loss(x, _LABELS, w),
    "nll of one row": lambda x, w: F.nll_loss(x[0], _LABELS[0], w, reduction="none"),
    "smoothed": lambda x, w: F.cross_entropy(x, _LABELS, w, reduction="sum", label_smoothing=0.2),
    "images": lambda x, w: F.cross_entropy(x.T.reshape(1, 3, 2, 2), _LABELS.view(1, 2, 2), w),
    "bce": lambda x, w: F.binary_cross_entropy(x.sigmoid(), _PROBS, w),
    "logits": lambda x, w: F.binary_cross_entropy_with_logits(x, _PROBS, w),
    "positives": lambda x, w: F.binary_cross_entropy_with_logits(x, _PROBS, pos_weight=w),
    "soft_margin's target": lambda x, w: F.soft_margin_loss(x, w.expand(4, 3)),
    "multi_margin": lambda x, w: F.multi_margin_loss(x, _LABELS.clamp(min=0), 2, weight=w),
}


@pytest.mark.parametrize("name", WEIGHTED)
def test_the_tangent_of_a_losss_weights_counts(name):
    x, w = torch.randn(4, 3, dtype=torch.float64), torch.rand(3, dtype=torch.float64) + 0.5
    assert_tangent_of_constant(WEIGHTED[name], x, w)


def test_multilabel_margins_tangent_at_infinite_scores_is_its_gradient():
    scores = torch.tensor([torch.inf, torch.inf, 0.3, 0.1]).repeat(5, 1)
    loss = partial(F.multilabel_margin_loss, target=torch.tensor([0, 2, -1, 0]))
    (expected,) = torch.autograd.grad(loss(x := scores[0].clone().requires_grad_()), x)
    assert vmap(torch.func.jacfwd(loss))(scores).equal(expected.expand(5, 4))


LABELS = torch.tensor([2, 0, 2])
SIGNS = tensor([1, -1, 1])

# Each case is a function, then the shapes or values of its arguments.
CASES = {
    "soft_margin": (lambda x: F.soft_margin_loss(x, SIGNS), tensor([0, 300, -300])),
    "multi_margin": (lambda x: F.multi_margin_loss(x, LABELS, 2, 1.5, SIGNS + 2), (3, 3)),
    "multilabel_margin": (
        lambda x: F.multilabel_margin_loss(x, torch.tensor([[1, 1, -1], [2, -1, 0]])),
        (2, 3),
    ),
    "huber": (lambda x: F.huber_loss(x, SIGNS), tensor([1.5, 3, 1])),
    "soft_margin, moderate": (lambda x: F.soft_margin_loss(x, SIGNS, reduction="none"), (2, 3)),
    "bce by its input": (
        lambda x: F.binary_cross_entropy(x.sigmoid(), SIGNS.sigmoid(), SIGNS + 2, reduction="sum"),
        (3,),
    ),
    "bce by its target": (lambda y: F.binary_cross_entropy(SIGNS.sigmoid(), y.sigmoid()), (3,)),
    "bce": (lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), SIGNS + 2), (3,), (3,)),
}


@pytest.mark.parametrize("name", CASES)
def test_forward_mode_and_second_derivatives_equal_finite_differences(name):
    assert_derivatives(*CASES[name])
