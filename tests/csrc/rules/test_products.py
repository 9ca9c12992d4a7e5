import math
from functools import partial

import pytest
import torch
from layer_checks import OUTER, assert_matches_stock, itself, randn
from torch.func import hessian, jacfwd, jacrev, jvp, vmap

from batchrules.testing import assert_vmap_matches_loop

rnd = partial(torch.randn, dtype=torch.float64)
# An outer product, few rows, few columns, and none of those.
SIZES = [(3, 1, 4), (1, 1, 1), (2, 8, 8), (1, 5, 4), (40, 40, 2), (20, 20, 1), (3, 4, 5)]


def viewed(product):
    return lambda *args: product(*args).view(-1)


@pytest.mark.parametrize(("m", "k", "n"), SIZES)
def test_mm_matches_the_loop(m, k, n):
    assert_vmap_matches_loop(viewed(torch.mm), rnd(m, k), rnd(k, n))


@pytest.mark.parametrize(("m", "k", "n"), SIZES)
@pytest.mark.parametrize("groups", [1, 2])
def test_bmm_matches_the_loop(groups, m, k, n):
    assert_vmap_matches_loop(viewed(torch.bmm), rnd(groups, m, k), rnd(groups, k, n))


@pytest.mark.parametrize("bias", [(), (1,), (5,), (3, 1), (3, 5)])
def test_addmm_matches_the_loop(bias):
    addmm = partial(torch.addmm, beta=0.5, alpha=-2)
    assert_vmap_matches_loop(addmm, rnd(bias), rnd(3, 4), rnd(4, 5))


def test_inside_an_empty_outer_batch():
    inner = vmap(torch.bmm, (0, None))
    assert vmap(inner, (0, None))(rnd(0, 3, 2, 1, 8), rnd(2, 8, 8)).shape == (0, 3, 2, 1, 8)


def test_a_shared_operand_is_not_copied_for_each_example():
    x, shared = rnd(16, 2, 1, 32), rnd(2, 32, 32)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        vmap(torch.bmm, (0, None))(x, shared)
    assert max(event.cpu_memory_usage for event in profile.function_events) < 2 * shared.nbytes


@pytest.mark.parametrize(
    ("product", "a", "b"),
    [
        (torch.mm, rnd(3, 2, 1), rnd(3, 4, 5)),
        (torch.mm, rnd(3, 2, 1), rnd(3, 1, 5).float()),
        (torch.bmm, rnd(3, 2, 4, 1), rnd(3, 3, 1, 5)),
    ],
)
def test_operands_that_do_not_fit_raise(product, a, b):
    with pytest.raises(RuntimeError, match=r"size|type"):
        vmap(product)(a, b)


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


@pytest.mark.parametrize(
    "product",
    [
        lambda a, x: a @ x,
        lambda a, x: a @ x[0],
        lambda a, x: x @ a,
        lambda a, x: torch.addmm(x, a, x),
        lambda a, x: torch.sparse.mm(a, x) if a.is_sparse else a @ x,
        lambda a, x: (
            torch.sparse.addmm(x.cos(), a, x, beta=2) if a.is_sparse else 2 * x.cos() + a @ x
        ),
        lambda a, x: torch.nn.functional.linear(x, a),
    ],
)
@pytest.mark.parametrize(
    "transform",
    [
        lambda f, xs: vmap(f, 1)(xs),
        lambda f, xs: vmap(torch.func.grad(lambda x: f(x).sin().sum()))(xs),
        lambda f, xs: jacrev(f)(xs[0]),
        lambda f, xs: torch.autograd.functional.jacobian(f, xs[0], vectorize=True),
        lambda f, xs: vmap(lambda x: jvp(f, (x,), (x.cos(),)))(xs),
        lambda f, xs: jvp(vmap(f), (xs,), (xs.cos(),)),
        lambda f, xs: jacfwd(jacfwd(lambda x: f(x).sin()))(xs[0]),
        lambda f, xs: jacrev(jacfwd(lambda x: f(x).sin()))(xs[0]),
        lambda f, xs: hessian(lambda x: f(x).sin().sum())(xs[0]),
        lambda f, xs: jacfwd(lambda x: jacrev(lambda y: f(x) * y.sin())(xs[1, 0]))(xs[0]),
    ],
)
@pytest.mark.usefixtures("no_fallback")
def test_a_constant_sparse_matrix_times_a_batch_equals_the_dense_product(product, transform):
    dense, xs = rnd(3, 3).relu(), rnd(3, 3, 3)
    actual = transform(partial(product, dense.to_sparse()), xs)
    torch.testing.assert_close(actual, transform(partial(product, dense), xs))


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (torch.addmm, [(3, 2), (3, 4), (4, 2)]),
        (torch.addmv, [(3,), (3, 4), (4,)]),
        (torch.addbmm, [(3, 2), (2, 3, 4), (2, 4, 2)]),
        (torch.baddbmm, [(2, 3, 2), (2, 3, 4), (2, 4, 2)]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_a_product_of_integers_keeps_its_dtype_with_float_factors(op, shapes, dtype):
    operands = [torch.randint(9, shape, dtype=dtype) for shape in shapes]
    assert_vmap_matches_loop(partial(op, beta=2.0, alpha=3.5), *operands)
