"""Every order of forward and reverse mode, against enumeration of the alignments."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from ctc_reference import RAGGED, close, enumerated, enumerated_batch, randn
from torch.autograd import forward_ad, functional
from torch.func import grad, hessian, jacfwd, jacrev, jvp, linearize, vmap

import batchrules

pytestmark = pytest.mark.usefixtures("either_route")
MODES = [jacrev, jacfwd]
named = lambda modes: "-".join(mode.__name__ for mode in modes)


@pytest.fixture(params=["true derivative", "stock's, through log_softmax"])
def pair(request):
    """Our loss and the reference, each a function of (5, 4, 3) scores and a reduction."""
    if request.param == "true derivative":
        return lambda x, r="sum": batchrules.ctc_loss(
            x, *RAGGED, reduction=r
        ), lambda x, r="sum": enumerated_batch(x, r)
    return (
        lambda x, r="sum": F.ctc_loss(x.log_softmax(-1), *RAGGED, reduction=r),
        lambda x, r="sum": enumerated_batch(x.log_softmax(-1), r),
    )


def agree(pair, transform, *arguments):
    got = transform(pair[0])(*arguments)
    torch._C._functorch._set_vmap_fallback_enabled(True)  # the reference may loop
    with batchrules.disabled():
        close(got, transform(pair[1])(*arguments))


@pytest.mark.parametrize("modes", [*zip(MODES), *itertools.product(MODES, repeat=2)], ids=named)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_first_and_second_order_in_any_modes(pair, modes, reduction):
    def transform(loss):
        f = lambda x: loss(x, reduction).sin()  # so that the loss's gradient varies too
        for mode in modes:
            f = mode(f)
        return f

    agree(pair, transform, randn(5, 4, 3))


def test_hessians_inside_vmap(pair):
    agree(pair, lambda f: vmap(hessian(f), 2), randn(5, 4, 2, 3))


def test_per_sample_gradient_penalty(pair):
    agree(pair, lambda f: vmap(grad(lambda x: grad(f)(x).square().sum())), randn(2, 5, 4, 3))


def test_linearize(pair):
    v = randn(5, 4, 3)
    both = lambda f, x: (linearize(f, x)[1](v), linearize(grad(f), x)[1](v))
    agree(pair, lambda f: lambda x: both(f, x), randn(5, 4, 3))


@pytest.mark.parametrize("modes", list(itertools.product(MODES, repeat=2)), ids=named)
@pytest.mark.parametrize("classes", [3, 4])
def test_second_order_of_hypotheses_that_share_their_scores(modes, classes):
    targets, lengths = torch.tensor([[1, 2], [2, 2], [2, 1]]), torch.tensor([2, 2, 1])
    score = lambda x, y, n: batchrules.ctc_loss(x, y, [4], n, reduction="sum")
    pair = (
        lambda x: vmap(score, (None, 0, 0))(x, targets, lengths).sin(),
        lambda x: torch.stack([enumerated(x, y) for y in ([1, 2], [2, 2], [2])]).sin(),
    )
    agree(pair, lambda f: modes[0](modes[1](f)), randn(4, classes))


@pytest.mark.parametrize("modes", list(itertools.product(MODES, repeat=2)), ids=named)
def test_stocks_convention_holds_at_every_order(modes):
    valid = (torch.arange(5)[:, None] < RAGGED[1])[..., None]
    pair = (
        lambda x: F.ctc_loss(x, *RAGGED, reduction="sum"),
        lambda x: enumerated_batch(x, "sum") + (x.exp() * valid).sum(),
    )
    x = randn(5, 4, 3)
    agree(pair, lambda f: lambda x: (modes[1](f)(x), modes[0](modes[1](f))(x)), x)


@pytest.mark.parametrize("mode", MODES)
def test_a_hessian_vector_product_is_differentiable_in_its_vectors(pair, mode):
    x = randn(5, 4, 3)

    def transform(loss):
        def product(weights, v):
            return jvp(grad(lambda x: (loss(x, "none") * weights).sum()), (x,), (v,))[1]

        return mode(product, argnums=(0, 1))

    agree(pair, transform, randn(4), randn(5, 4, 3))


@pytest.mark.parametrize("modes", list(itertools.product(MODES, repeat=3)), ids=named)
def test_a_third_derivative_is_refused(modes):
    f = lambda x: batchrules.ctc_loss(x, torch.tensor([1]), [2], [1])
    with pytest.raises(NotImplementedError, match="third derivative"):
        modes[0](modes[1](modes[2](f)))(randn(2, 2))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_gradcheck_on_unnormalised_scores(reduction):
    f = lambda x: batchrules.CTCLoss(reduction=reduction)(x, *RAGGED)
    x = (2 * randn(5, 4, 3) + 1).requires_grad_()
    assert torch.autograd.gradcheck(
        f, x, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True
    )
    assert torch.autograd.gradgradcheck(f, x, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.parametrize(
    "use",
    [
        lambda f, x, v: functional.hvp(f, x, v),
        lambda f, x, v: functional.vhp(f, x, v),
        lambda f, x, v: functional.jvp(f, x, v),
        lambda f, x, v: functional.hessian(f, x, vectorize=True),
        lambda f, x, v: functional.jacobian(f, x, vectorize=True, strategy="forward-mode"),
    ],
)
def test_plain_autograd_when_eager(pair, use):
    batchrules.enable(eager=True)
    agree(pair, lambda f: lambda *a: use(f, *a), randn(5, 4, 3), randn(5, 4, 3))


def test_a_tangent_may_have_another_dtype():
    x, v = randn(5, 4, 3), torch.randn(5, 4, 3)
    with forward_ad.dual_level():
        loss = batchrules.ctc_loss(forward_ad.make_dual(x, v), *RAGGED, reduction="none")
        tangent = forward_ad.unpack_dual(loss).tangent
    close(tangent, jvp(enumerated_batch, (x,), (v.double(),))[1])


def test_zero_infinity_zeroes_every_derivative():
    f = lambda x: F.ctc_loss(x, torch.tensor([1, 1]), [2], [2], zero_infinity=True)
    x = randn(3, 2)
    for derivative in (jacfwd(f), hessian(f), jacfwd(jacfwd(f)), jacrev(jacrev(f))):
        assert (derivative(x) == 0).all()


def test_changing_the_scores_before_backward_is_caught():
    scores = randn(5, 4, 3).requires_grad_() + 0
    loss = batchrules.ctc_loss(scores, *RAGGED)
    scores.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
