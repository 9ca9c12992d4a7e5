import itertools

import pytest
import torch
from torch import Tensor
from torch.func import grad, hessian, jacfwd, jacrev, jvp, linearize, vmap
from torch.testing import assert_close

import batchrules
from batchrules import fallbacks

pytestmark = pytest.mark.filterwarnings(
    "ignore:Attempted to insert a get_attr", "ignore:There is a performance drop"
)
NUMBERS = itertools.count()


def save_inputs(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


def cube_gradient(ctx, g):
    return 3 * ctx.saved_tensors[0] ** 2 * g


def custom_op(
    kernel, backward=None, setup=None, schema="(Tensor x) -> Tensor", name=None, edits=()
):
    name = name or f"derived::op{next(NUMBERS)}"
    op = torch.library.custom_op(name, kernel, mutates_args=edits, schema=schema)
    if backward:
        op.register_autograd(backward, setup_context=setup)
    return op


def defined_op(kernel, backward=None, setup=None):
    name = f"op{next(NUMBERS)}"
    torch.library.define(f"derived::{name}", "(Tensor x) -> Tensor")
    torch.library.impl(f"derived::{name}", "cpu", kernel)
    if backward:
        torch.library.register_autograd(f"derived::{name}", backward, setup_context=setup)
    return getattr(torch.ops.derived, name)


def numpy_cube(x):
    return torch.as_tensor(x.numpy(force=True) ** 3)


def cube(define=custom_op):
    return define(numpy_cube, cube_gradient, save_inputs)


@pytest.fixture(scope="module")
def cubes():
    with batchrules.disabled():  # as before the import, which ends by turning the rules on
        earlier = cube(custom_op), cube(defined_op)
    return *earlier, cube(custom_op), cube(defined_op)


TRANSFORMS = {
    "jvp": lambda f: lambda x: jvp(f, (x,), (x.cos(),)),
    "jacfwd": jacfwd,
    "jacrev": jacrev,
    "hessian": hessian,
    "jacfwd twice": lambda f: jacfwd(jacfwd(f)),
    "jacrev twice": lambda f: jacrev(jacrev(f)),
    "jacrev of jacfwd": lambda f: jacrev(jacfwd(f)),
    "vmap outside": lambda f: vmap(jacfwd(f)),
    "vmap inside": lambda f: jacfwd(vmap(f)),
    "linearize": lambda f: lambda x: linearize(f, x)[1](x.cos()),
    "linearize of vmap": lambda f: lambda x: linearize(vmap(f), x)[1](x.cos()),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives_follow_the_backward_formula(cubes, name):
    x, transform = torch.randn(2, 2, dtype=torch.double), TRANSFORMS[name]
    expected = transform(lambda x: (x.sin() ** 3).cos())(x)
    for op in cubes:
        assert_close(transform(lambda x, op=op: op(x.sin()).cos())(x), expected)


def test_per_sample_gradients_do_not_loop():
    op, w, xs = cube(), torch.randn(3), torch.randn(4, 3)
    op.register_vmap(lambda info, dims, x: (op(x), dims[0]))
    with batchrules.audit(strict=True):
        grads = batchrules.per_sample_grad(lambda w, x: op(w * x).sum())(w, xs)
    assert_close(grads, 3 * w**2 * xs**3)


@pytest.mark.parametrize("name", ["jacfwd", "jacrev", "vmap inside", "linearize"])
def test_lists_options_and_several_results(name):
    def kernel(pair, bias, shift=1, *, scale=2.0):
        product = pair[0] * pair[1] * scale
        return [product + shift, product * 3], product > 0, product.abs()

    def setup(ctx, inputs, keyword_only_inputs, output):
        assert ctx.needs_input_grad[0][0] and not ctx.needs_input_grad[1]
        ctx.save_for_backward(*inputs[0])
        ctx.scale = keyword_only_inputs["scale"]
        ctx.mark_non_differentiable(output[2])

    def backward(ctx, grads, *_):
        g = (grads[0] + 3 * grads[1]) * ctx.scale
        return [g * x for x in ctx.saved_tensors[::-1]], None, None

    def through(op, constant):
        def f(x):
            (a, b), _, size = op([x, x.sin()], None, scale=0.5)
            return a * b * constant(size)

        return TRANSFORMS[name](f)

    arguments = "(Tensor[] pair, Tensor? bias, int shift=1, *, float scale=2.0)"
    op = custom_op(kernel, backward, setup, f"{arguments} -> (Tensor[], Tensor, Tensor)")
    op.register_vmap(lambda info, dims, *args, **options: (op(*args, **options), 0))
    x = torch.randn(2, 2)
    assert_close(through(op, lambda x: x)(x), through(kernel, Tensor.detach)(x))


def test_a_complex_tangent_is_not_conjugated():
    backward = lambda ctx, g: 3 * ctx.saved_tensors[0].conj() ** 2 * g
    x, tangent = torch.randn(2, 3, dtype=torch.cdouble)
    found = jvp(custom_op(numpy_cube, backward, save_inputs), (x,), (tangent,))[1]
    assert_close(found, 3 * x**2 * tangent)


def test_the_slope_of_an_argument_without_a_tangent_may_be_nan():
    def backward(ctx, g):
        x, n = ctx.saved_tensors
        return g * n * x ** (n - 1), g * x**n * x.log()

    op = custom_op(lambda x, n: x**n, backward, save_inputs, "(Tensor x, Tensor n) -> Tensor")
    assert jacfwd(op)(torch.tensor(-2.0), torch.tensor(3.0)) == 12


def test_a_formula_of_zeros_gives_a_tangent_of_zeros():
    op = custom_op(lambda x: x.round(), lambda ctx, g: torch.zeros_like(g))
    assert not jacfwd(op)(torch.randn(3)).any()


@pytest.mark.parametrize("define", [custom_op, defined_op])
@pytest.mark.parametrize("name", ["jvp", "jacrev", "linearize"])
def test_an_op_without_a_formula_raises_unless_it_is_constant(define, name):
    op, x = define(numpy_cube), torch.randn(3)
    with pytest.raises(RuntimeError, match=r"derived::op\d+ .* no formula from register_autograd"):
        TRANSFORMS[name](op)(x)
    index = define(lambda x: x.argsort())
    expected = TRANSFORMS[name](lambda x: (x * x.detach() ** 3)[x.argsort()])(x)
    assert_close(TRANSFORMS[name](lambda x: (x * op(x.detach()))[index(x)])(x), expected)


@pytest.mark.parametrize("opaque", ["op", "numpy", "once"])
def test_a_formula_that_autograd_cannot_follow_raises_in_forward_mode(opaque):
    double = custom_op(lambda x: x * 2)
    backward = {
        "op": lambda ctx, g: double(g),
        "numpy": lambda ctx, g: torch.from_numpy(g.numpy(force=True) * 2),
        "once": torch.autograd.function.once_differentiable(lambda ctx, g: g * 2),
    }[opaque]
    with pytest.raises(RuntimeError, match="a backward formula that autograd can differentiate"):
        jacfwd(custom_op(lambda x: x * 2, backward))(torch.ones(2))


def test_an_op_that_writes_raises_for_a_tangent_alone():
    schema, x = "(Tensor(a!) x) -> ()", torch.ones(2)
    double_ = custom_op(lambda x: x.mul_(2) is None or None, schema=schema, edits=["x"])
    with pytest.raises(RuntimeError, match="it writes to an argument"):
        jvp(lambda x: double_(y := x * 1) or y, (x,), (x,))
    assert jvp(lambda x: double_(y := x.detach() * 1) or y * x, (x,), (x,))[1].tolist() == [2, 2]


def test_an_op_that_is_defined_anew_gets_its_new_formula():
    for factor in 2, 5:
        scale = lambda *args, factor=factor: args[-1] * factor
        assert jacfwd(custom_op(scale, scale, name="derived::again"))(torch.ones(())) == factor


def test_a_users_intercept_comes_first():
    op = cube(defined_op)
    with fallbacks.register(op.default, fallbacks.intercept(lambda x: 7 * x)):
        assert grad(op)(torch.ones(())) == 7
    assert grad(op)(torch.ones(())) == 3


@pytest.mark.parametrize("backward", [cube_gradient, None], ids=["formula", "none"])
def test_a_right_batch_rule_passes_the_comparison_with_a_loop(backward):
    op = defined_op(numpy_cube, backward, save_inputs)
    with fallbacks.register(op.default, fallbacks.pointwise):
        batchrules.testing.assert_vmap_matches_loop(op, torch.randn(2, dtype=torch.double))


def test_disable_restores_stock(cubes):
    with batchrules.disabled():
        assert [jacfwd(op)(torch.ones(())) for op in cubes] == [0] * 4
