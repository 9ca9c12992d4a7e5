import pytest
import torch
import torch.nn.functional as F
from derivative_checks import rand, tensor
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jvp, linearize
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import batchrules


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_replaced_formula_keeps_the_dtype(dtype):
    x = rand(4, dtype=dtype).requires_grad_()
    fn = lambda x: F.layer_norm(x, (4,)).cumprod(0).logcumsumexp(0)
    assert [each.dtype for each in jvp(fn, (x,), (x,))] == [dtype, dtype]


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
            return forward_ad.unpack_dual(
                forward_ad.make_dual(tensor([3, 1, 3]), tensor([1, -1, 1])) ** 1j
            ).tangent

    with batchrules.disabled():
        expected = tangent()
    assert tangent().equal(expected)


@pytest.mark.parametrize(
    "f",
    [lambda x: torch.igamma(tensor([3, 1, 3]), x).sum(), lambda x: x.sinc().sum()],
    ids=["a tangent by hand", "a view of a zero tangent"],
)
def test_a_formula_can_be_compiled(f):
    x = tensor([0.5, 1.5, 2])
    compiled = torch.compile(jacfwd(jacfwd(f)), backend="eager", fullgraph=True)
    assert_close(compiled(x), torch.autograd.functional.hessian(f, x))
