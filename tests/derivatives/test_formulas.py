import math

import pytest
import torch
import torch.nn.functional as F
from derivative_checks import assert_derivatives, rand, tensor
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, linearize
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import batchrules
from batchrules._core import watch

LABELS, INDEX = torch.tensor([2, 0, 2]), torch.tensor([0, 0, 1, 0])
SIGNS, BAGS = tensor([1, -1, 1]), torch.tensor([0, 2, 2])
FAR_APART = tensor([-800, 0.5, 800])
TURNS = SIGNS + 2j
MASK = tensor([[0, -torch.inf, 0], [-torch.inf] * 3])

# name: a function, and the shapes or values of its arguments
CASES = {
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (2, 3), w, b), (2, 2, 3), (2, 3), (2, 3)),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), (4, 2), (2,), (2,)),
    "batch_norm in eval": (lambda x, w: F.batch_norm(x, SIGNS, SIGNS + 2, w), (2, 3, 2), (3,)),
    "instance_norm": (F.instance_norm, (2, 2, 4)),
    "group_norm": (lambda x, w: F.group_norm(x, 2, w), (2, 4, 3), (4,)),
    "rms_norm": (lambda x, w: F.rms_norm(x, (3,), w), (2, 3), (3,)),
    "weight_norm": (torch._weight_norm, (2, 3), (2, 1)),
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
    "real product of complex numbers": (
        lambda x: ((x * TURNS + x).prod(dtype=x.dtype), (x * TURNS + x).prod(0, dtype=x.dtype)),
        (3,),
    ),
    "renorm": (lambda x: x.renorm(2, 0, 1.5), tensor([[0, 0], [1, 0.5], [3, 0]])),
    "segments of zeros": (
        lambda x: torch.segment_reduce(x, "prod", lengths=torch.tensor([3, 2])),
        tensor([0, 2, 0, 0, 3]),
    ),
    "logaddexp": (lambda x, y: (x.logaddexp(y), (2 * x).logaddexp2(y)), FAR_APART, (3,)),
    "special": (
        lambda x: (torch.igamma(SIGNS + 2, x), torch.special.zeta(SIGNS + 3, x)),
        SIGNS + 2,
    ),
    "safe_softmax": (lambda x: torch._safe_softmax(x + MASK, 1), (2, 3)),
    "scatter prod": (lambda x, y: x.scatter_reduce(0, INDEX, y, "prod"), (3,), (4,)),
    "index mean": (lambda x, y: x.index_reduce(1, INDEX, y, "mean"), (2, 3), (2, 4)),
    "segments": (lambda x: torch.segment_reduce(x, "mean", lengths=LABELS + 1), (7, 2)),
    "bag": (
        lambda w, s: F.embedding_bag(INDEX, w, BAGS, mode="sum", per_sample_weights=s),
        (2, 3),
        (4,),
    ),
    "bag mean": (lambda w: F.embedding_bag(INDEX, w, BAGS, padding_idx=1), (2, 3)),
    "bag max": (lambda w: F.embedding_bag(INDEX, w, BAGS, mode="max"), (2, 3)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:index_reduce.. is in beta", "ignore:Casting complex values")
def test_forward_mode_and_second_derivatives_equal_finite_differences(name):
    fn, *args = CASES[name]
    args = [rand(*arg) if isinstance(arg, tuple) else arg for arg in args]
    assert_derivatives(fn, *args, third=name.endswith("_norm"))


@pytest.mark.parametrize("tangent_by", ["jvp", "jacfwd", "dual_level"])
def test_a_model_with_layer_norm_trains_through_its_tangent(tangent_by):
    x, v, w = rand(3), rand(3), rand(4, 3).requires_grad_()

    def loss(norm, w):
        model = lambda x: norm(w @ x, (4,)).tanh()
        if tangent_by == "dual_level":
            with forward_ad.dual_level():
                return (
                    forward_ad.unpack_dual(model(forward_ad.make_dual(x, v))).tangent.square().sum()
                )
        tangent = jvp(model, (x,), (v,))[1] if tangent_by == "jvp" else jacfwd(model)(x) @ v
        return tangent.square().sum()

    by_hand = lambda h, _: (h - h.mean()) / (h.var(correction=0) + 1e-5).sqrt()
    expected = torch.autograd.grad(loss(by_hand, w), w)[0]
    assert_close(grad(lambda w: loss(F.layer_norm, w))(w.detach()), expected)
    if tangent_by != "dual_level":  # outside transforms, torch's formula stays
        assert_close(torch.autograd.grad(loss(F.layer_norm, w), w)[0], expected)


def test_a_first_derivative_of_layer_norm_dispatches_the_ops_that_stock_does():
    def ops():
        seen, x, fn = [], torch.ones(4), lambda x: F.layer_norm(x, (4,)).sum()
        with watch.ops(seen.append):
            grad(fn)(x), jvp(fn, (x,), (x,))
        return seen

    ops()  # torch's lazy imports
    with batchrules.disabled():
        expected = ops()
    assert set(ops()) == set(expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_replaced_formula_keeps_the_dtype(dtype):
    x = rand(4, dtype=dtype).requires_grad_()
    fn = lambda x: F.layer_norm(x, (4,)).cumprod(0).logcumsumexp(0)
    assert [each.dtype for each in jvp(fn, (x,), (x,))] == [dtype, dtype]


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


@pytest.mark.parametrize(
    "squares",
    [
        lambda x: x.pow(torch.full_like(x, 2)),
        lambda x: torch.linalg.eigvalsh(x.diag()).square(),
        lambda x: torch.linalg.svdvals(x.diag()).square(),
    ],
    ids=["pow", "eigvalsh", "svdvals"],
)
def test_a_formula_that_reads_a_tangent_runs_under_a_dispatch_mode(squares):
    x, v = tensor([1, 1, 2]), rand(3)
    with FlopCounterMode(display=False):
        _, got = jvp(grad(lambda x: squares(x).sum()), (x,), (v,))
    assert_close(got, 2 * v)


def test_backward_through_the_gradient_of_a_scattered_product_is_right_at_two_zeros():
    x, index = tensor([0, 0, 2]).requires_grad_(), torch.zeros(3, dtype=torch.long)
    grad(lambda x: tensor([1]).scatter_reduce(0, index, x, "prod").sum())(x)[0].backward()
    assert_close(x.grad, tensor([0, 2, 0]))


# Stock's forward mode is wrong or missing for each.
LINEARIZED = {
    "logcumsumexp": lambda x: (400 * x).logcumsumexp(0)[1],
    "pow": lambda x: ((x + 1) ** 1j).imag.sum(),
    "cdist": lambda x: torch.cdist(x[:, None], x[:, None] + 5).sin().sum(),
}


@pytest.mark.parametrize("f", LINEARIZED.values(), ids=LINEARIZED)
def test_linearize_takes_our_formulas(f):
    x, v = tensor([0, 0.001, 2]), rand(3)
    assert_close(linearize(f, x)[1](v), torch.autograd.functional.jacobian(f, x) @ v)


def test_forward_mode_around_grad_takes_our_formulas():
    slope = grad(lambda x: torch.linalg.svdvals(x).pow(4).sum())
    x, v = tensor([2, 2, 1]).diag(), rand(3, 3)
    _, expected = torch.autograd.functional.jvp(lambda x: 4 * x @ x.T @ x, x, v)
    assert_close(linearize(slope, x)[1](v), expected)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(slope(forward_ad.make_dual(x, v))).tangent, expected)


def test_forward_mode_outside_transforms_keeps_stocks_tangent():
    def tangent():
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(forward_ad.make_dual(SIGNS + 2, SIGNS) ** 1j).tangent

    with batchrules.disabled():
        expected = tangent()
    assert tangent().equal(expected)


@pytest.mark.parametrize(
    "f",
    [lambda x: torch.igamma(SIGNS + 2, x).sum(), lambda x: x.sinc().sum()],
    ids=["a tangent by hand", "a view of a zero tangent"],
)
def test_a_formula_can_be_compiled(f):
    x = tensor([0.5, 1.5, 2])
    compiled = torch.compile(jacfwd(jacfwd(f)), backend="eager", fullgraph=True)
    assert_close(compiled(x), torch.autograd.functional.hessian(f, x))
