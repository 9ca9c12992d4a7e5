import math

import pytest
import torch
import torch.nn.functional as F
from derivative_checks import assert_derivatives, tensor
from torch.func import grad, hessian, jacfwd, jacrev
from torch.testing import assert_close

SIGNS = tensor([1, -1, 1])
FAR_APART = tensor([-800, 0.5, 800])
TURNS = tensor([1, -1, 1]) + 2j

# Each case is a function, then the shapes or values of its arguments.
CASES = {
    "activations": (lambda x: (F.silu(x), F.mish(x), F.glu(x), F.hardsigmoid(3 * x)), (4,)),
    "mish far from zero": (F.mish, FAR_APART),
    "hardsigmoid_": (lambda x: F.hardsigmoid(x * 3, inplace=True), (4,)),
    "logit": (lambda x: x.logit(0.1), tensor([0, 0.3, 1])),
    "logit inside its ends": (lambda x: (x.logit(), (x * 1).logit_(0.2)), tensor([0.1, 0.3, 0.9])),
    "pow": (lambda x, y: (x**y, x.clone().pow_(y)), tensor([1.5, 2, 3]), tensor([0, 1, 0])),
    "pow at zero": (lambda x: (x ** tensor([0, 1, 2, 3]), x ** torch.tensor(2)), tensor([0] * 4)),
    "pow of negative numbers": (lambda x: x ** tensor([0, 1, 2, -3]), tensor([-1, -2, -3, -0.5])),
    "pow, real and complex": (
        lambda x: (x**1.5j, (1 + 2j) ** x, x**TURNS, TURNS**x, (TURNS * x).pow_(x), x ** TURNS[0]),
        tensor([0.5, 1.5, 2]),
    ),
    "pow of lists": (
        lambda x: (
            *torch._foreach_pow([x, x + 1], [TURNS, x]),
            *torch._foreach_pow([x, x + 1], [1.5j, 2]),
            *torch._foreach_pow([x], 2 + 1j),
            *torch._foreach_pow(2, [x]),
        ),
        tensor([0.5, 1.5, 2]),
    ),
    "pow of lists, in place": (
        lambda x: (
            *torch._foreach_pow_([TURNS * x, x + 1], [x, x]),
            *torch._foreach_pow_([TURNS * x, x + 1], [1.5j, 2]),
            *torch._foreach_pow_([x + 1], 3),
        ),
        tensor([0.5, 1.5, 2]),
    ),
    "complex pow at an exponent of zero": (lambda x: (1 + 1j * x) ** (1j * x), tensor([0, 1])),
    "rsub from a complex number": (lambda x: (1j - x, torch.rsub(x, 1j, alpha=2j)), (3,)),
    "logaddexp": (lambda x, y: (x.logaddexp(y), (2 * x).logaddexp2(y)), FAR_APART, (3,)),
    "special": (
        lambda x: (torch.igamma(SIGNS + 2, x), torch.special.zeta(SIGNS + 3, x)),
        SIGNS + 2,
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:Casting complex values")
def test_forward_mode_and_second_derivatives_equal_finite_differences(name):
    assert_derivatives(*CASES[name])


def test_backward_through_the_gradient_of_a_power_reaches_an_exponent_of_zero():
    base, exponent = tensor([2, 4]), tensor([0, 1]).requires_grad_()
    grad(lambda x, y: x.pow(y).sum())(base, exponent).sum().backward()
    assert_close(exponent.grad, tensor([1 / 2, 1 + math.log(4)]))


@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
def test_sinc_has_its_second_derivative_at_zero(outer, inner):
    x, f = tensor([0, 0.003, 0.3]), lambda x: (x.sinc() + x.clone().sinc_()).sum() / 2
    by_hand = hessian(lambda x: ((math.pi * x).sin() / (math.pi * x)).sum())(x[1:]).diagonal()
    assert_close(outer(inner(f))(x), torch.cat([tensor([-(math.pi**2) / 3]), by_hand]).diag())
