import pytest
import torch
from loop_checks import SIGNS, signed
from torch.func import grad, hessian, jacfwd, jacrev, jvp, linearize, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from version_marks import needs_hop_compile_step

import batchrules

pytestmark = needs_hop_compile_step


def python_cond(pred, true_fn, false_fn, operands=()):
    return (true_fn if pred else false_fn)(*operands)


def loop(f, in_dims):
    def run(*args):
        pairs = list(zip(args, in_dims, strict=True))
        size = next(x.size(dim) for x, dim in pairs if dim is not None)
        rows = [[x if dim is None else x.select(dim, i) for x, dim in pairs] for i in range(size)]
        return torch.stack([f(*row) for row in rows])

    return run


class Root(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.sqrt())
    backward = staticmethod(lambda ctx, g: g / (2 * ctx.saved_tensors[0].sqrt()))
    jvp = staticmethod(lambda ctx, t: t / (2 * ctx.saved_tensors[0].sqrt()))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)


# In each, one side is NaN or raises for the examples that do not take it.
def operands(cond, w, x):
    return cond(x.sum() > 0, lambda w, x: x.sqrt() @ w, lambda w, x: (-x).log() @ w.T, (w, x))


def closures(cond, w, x):
    h = x * w[0]
    return cond((x > 0)[:1], lambda: (h.log() * w).sin(), lambda: Root.apply(-h) + w)


def nested(cond, w, x):
    inner = lambda: cond(x[0] > 0.6, lambda: (x[0] - 0.6).sqrt() * w, lambda: x.log() * w)
    return cond(x[0] > 0, inner, lambda: w * (-x).sqrt())


def several_results(cond, w, x):
    root = lambda: {"a": x.sqrt().sum(), "b": (x.log()[:, None] * w, w)}
    found = cond(x[0] > 0, root, lambda: {"a": x[0], "b": (w * 2, w.square())})
    return found["a"] * found["b"][0] + found["b"][1]


def undefined_elsewhere(cond, w, x):
    index = (x[0] < 0) * 7
    factor = lambda: torch.linalg.cholesky(x.diag()) * w[index[None]]
    return cond(x[0] > 0, factor, lambda: w * x)


def used_without_grad_first(cond, w, x):
    def side():
        with torch.no_grad():
            scale = x.sum()
        return (x * w).sqrt().mul(1).add_(scale - scale)

    return cond(x[0] > 0, side, lambda: w * x)


def inner_transform(cond, w, x):
    def side():
        rows = vmap(lambda row: row * x.log())(w)
        rows.add_(1)
        return rows

    return cond(x[0] > 0, side, lambda: w * x)


PROGRAMS = (
    operands,
    closures,
    nested,
    several_results,
    undefined_elsewhere,
    used_without_grad_first,
    inner_transform,
)


def total(f):
    return lambda *args: f(*args).sin().sum()


def backward(f, *args):
    args = [x.clone().requires_grad_() for x in args]
    return torch.autograd.grad(total(f)(*args), args)


# Each takes the mapper, the function, two weights and six examples.
NESTINGS = {
    "vmap": lambda m, f, ws, xs: m(f, (None, 1))(ws[0], xs.T),
    "inner predicate": lambda m, f, ws, xs: m(m(f, (None, 0)), (0, None))(ws, xs[:2]),
    "outer predicate": lambda m, f, ws, xs: m(m(f, (0, None)), (None, 0))(ws, xs[:2]),
    "both": lambda m, f, ws, xs: backward(m(m(f, (None, 0)), (0, 1)), ws, xs.view(3, 2, 3)),
    "backward": lambda m, f, ws, xs: backward(m(f, (None, 0)), ws[0], xs),
    "grad outside": lambda m, f, ws, xs: grad(total(m(f, (None, 0))), (0, 1))(ws[0], xs),
    "grad inside": lambda m, f, ws, xs: m(grad(total(f)), (None, 0))(ws[0], xs),
    "grad between": lambda m, f, ws, xs: m(grad(total(m(f, (None, 0)))), (None, 0))(
        ws[0], xs.view(2, 3, 3)
    ),
    "jvp": lambda m, f, ws, xs: jvp(m(f, (None, 0)), (ws[0], xs), (ws[1], xs)),
    "hessian": lambda m, f, ws, xs: m(hessian(total(f), 1), (None, 0))(ws[0], xs),
    "twice reverse": lambda m, f, ws, xs: jacrev(m(grad(total(f), 1), (None, 0)))(ws[0], xs),
    "reverse of forward": lambda m, f, ws, xs: backward(m(jacfwd(f, 1), (None, 0)), ws[0], xs),
}


def weights():
    return torch.rand(2, 3, 3, dtype=torch.double) + 0.1


def given(program, cond=torch.cond):
    return lambda w, x: program(cond, w, x)


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_each_example_gets_its_own_side_and_its_derivatives(program, nesting):
    ws, xs = weights(), signed(3)
    expected = NESTINGS[nesting](loop, given(program, python_cond), ws, xs)
    for mapper in vmap, batchrules.vmap:
        with batchrules.audit() as report:
            assert_close(NESTINGS[nesting](mapper, given(program), ws, xs), expected)
        assert not report.loops and not report.splits


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_gradient_functions_keep_the_batch_whole(program):
    w, xs = weights()[0], signed(3)
    expected = torch.stack([backward(given(program, python_cond), w, x)[0] for x in xs])
    loss = total(given(program))
    with batchrules.audit(strict=True) as report:
        assert_close(batchrules.per_sample_grad(loss)(w, xs), expected)
        assert_close(batchrules.grad_norms(loss)(w, xs), expected.flatten(1).norm(dim=1))
    assert not report.splits


@pytest.mark.parametrize("row", range(6))
def test_an_example_that_is_nan_spoils_no_other_gradient(row):
    w, xs, loss = weights()[0], signed(3), total(given(closures))
    expected = batchrules.per_sample_grad(loss)(w, xs)
    xs[row, 1], others = torch.nan, torch.arange(6) != row
    assert_close(batchrules.per_sample_grad(loss)(w, xs)[others], expected[others])


@pytest.mark.parametrize("trace", ["make_fx", "compile"])
def test_a_traced_cond_serves_other_predicates(trace):
    w, xs = weights()[0].requires_grad_(), signed(3)
    f = vmap(given(operands), (None, 0))
    traced = make_fx(f)(w, xs) if trace == "make_fx" else torch.compile(f, backend="aot_eager")
    for batch in -xs, xs.abs():
        expected = backward(loop(given(operands, python_cond), (None, 0)), w, batch)[0]
        assert_close(torch.autograd.grad(total(traced)(w, batch), w)[0], expected)


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
def test_linearize_follows_the_side_that_is_taken():
    args = weights()[0], signed(3)[1]
    expected = jvp(given(operands, python_cond), args, args)[1]
    assert_close(linearize(given(operands), *args)[1](*args), expected)


@pytest.mark.parametrize(
    ("true_fn", "expected"),
    [(lambda x: x[:2], lambda x: x[:2].sum()), (lambda x: x.mul_(2) + 0, lambda x: 2 * x.sum())],
    ids=["shape", "edit"],
)
def test_sides_that_cannot_be_merged_split_the_batch(true_fn, expected):
    f = lambda x: torch.cond(x[0] > 0, true_fn, torch.clone, (x * 1,)).sum()
    xs = signed(3)
    assert_close(batchrules.vmap(f)(xs), torch.where(SIGNS > 0, vmap(expected)(xs), xs.sum(1)))
    with pytest.raises(RuntimeError, match="the examples disagree"):
        vmap(f)(xs)
