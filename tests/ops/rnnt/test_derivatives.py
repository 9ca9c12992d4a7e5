"""First and second derivatives, in every order of the two modes."""

import itertools

import pytest
import torch
from rnnt_reference import close, losses, ragged_batch, randn, reference
from torch.func import grad, jacfwd, jacrev, jvp, vjp

pytestmark = pytest.mark.usefixtures("either_route")
MODES = jacrev, jacfwd


@pytest.mark.parametrize("fused", [True, False])
def test_finite_differences(fused):
    logits, *rest = ragged_batch(2, 3, 2, 3)
    f = lambda x: losses(x, *rest, fused_log_softmax=fused)
    inputs = (logits.requires_grad_(),)
    batched = {"check_batched_grad": True}
    assert torch.autograd.gradcheck(
        f, inputs, check_forward_ad=True, check_batched_forward_grad=True, **batched
    )
    assert torch.autograd.gradgradcheck(f, inputs, check_fwd_over_rev=True, **batched)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(MODES, MODES)))
def test_second_derivatives_match_the_sum_over_paths(outer, inner, fused):
    logits, *rest = ragged_batch(2, 3, 2, 3)
    # Squared, so that the incoming gradient depends on the logits too.
    f = lambda loss: lambda x: loss(x.sin(), *rest, fused_log_softmax=fused).square()
    close(inner(f(losses))(logits), jacrev(f(reference))(logits))
    expected = torch.autograd.functional.jacobian(jacrev(f(reference)), logits)
    close(outer(inner(f(losses)))(logits), expected)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(MODES, MODES)))
def test_with_clamp_every_mode_sees_the_clamped_gradient(outer, inner, fused):
    logits, *rest = ragged_batch(1, 3, 2, 3)
    exact = grad(lambda x: reference(x, *rest, fused_log_softmax=fused).sum())
    clamped = lambda x: exact(x).clamp(-0.25, 0.25)
    assert not torch.equal(clamped(logits), exact(logits))
    f = lambda x: losses(x, *rest, clamp=0.25, fused_log_softmax=fused).sum()
    close(inner(f)(logits), clamped(logits))
    close(outer(inner(f))(logits), torch.autograd.functional.jacobian(clamped, logits))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_hessian_product_is_differentiable_in_its_weights_and_direction(transposed):
    logits, *rest = ragged_batch(2, 3, 2, 3)
    problem = logits, *rest, -1, 0.25, True
    lattice = torch.ops.batchrules.rnnt_loss(*problem)[1]
    product = lambda w, v: torch.ops.batchrules.rnnt_loss_hvp(w, v, lattice, transposed, *problem)
    inputs = randn(2).requires_grad_(), randn(*logits.shape).requires_grad_()
    assert torch.autograd.gradcheck(product, inputs, check_forward_ad=True)


def test_the_older_vmap_batches_a_jacobian_and_a_hessian():
    logits, *rest = ragged_batch(2, 3, 2, 3)
    functional = torch.autograd.functional
    for strategy in ("reverse-mode", "forward-mode"):
        got = functional.jacobian(
            lambda x: losses(x, *rest), logits, vectorize=True, strategy=strategy
        )
        close(got, functional.jacobian(lambda x: reference(x, *rest), logits))
    got = functional.hessian(lambda x: losses(x, *rest).sum(), logits, vectorize=True)
    close(got, functional.hessian(lambda x: reference(x, *rest).sum(), logits))


def test_a_masked_class_has_finite_second_derivatives():
    logits, *rest = ragged_batch(1, 4, 2, 4)
    logits[0, 1, :, :-1] = -torch.inf
    v = randn(*logits.shape)
    product = lambda f, x: jvp(grad(lambda x: f(x, *rest).sum()), (x,), (v,))[1]
    close(product(losses, logits), product(reference, logits.clamp(min=-500)))


def test_bfloat16_has_forward_mode_and_second_derivatives():
    logits, *rest = ragged_batch(2, 4, 2, 4)
    x, v = logits.bfloat16(), randn(*logits.shape).bfloat16()

    def derivatives(function, x, v):
        f = lambda x: function(x, *rest).sum()
        slope = lambda x: jvp(f, (x,), (v,))[1]
        return *jvp(slope, (x,), (v,)), *vjp(grad(f), x)[1](v)

    got = derivatives(losses, x, v)
    assert [part.dtype for part in got] == [torch.float32, torch.float32, torch.bfloat16]
    close(got, derivatives(reference, x.double(), v.double()), 2e-2)


@pytest.mark.parametrize("modes", list(itertools.product(MODES, repeat=3)))
def test_a_third_derivative_raises(modes):
    logits, *rest = ragged_batch(1, 2, 1, 2)
    with pytest.raises(NotImplementedError, match="third derivative"):
        modes[0](modes[1](modes[2](lambda x: losses(x, *rest))))(logits)
