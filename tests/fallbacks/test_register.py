import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, functionalize, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

import batchrules
from batchrules.fallbacks import Batched, decompose, intercept, pointwise, register
from batchrules.testing import assert_vmap_matches_loop

aten = torch.ops.aten

TRANSFORMS = {
    "vmap": lambda f: vmap(f),
    "vmap(vmap)": lambda f: lambda xs: vmap(vmap(f))(xs[None]),
    "vmap(grad)": lambda f: vmap(grad(f)),
    "grad(vmap)": lambda f: grad(lambda xs: vmap(f)(xs).sum()),
    "grad(vmap(grad))": lambda f: grad(lambda xs: vmap(grad(f))(xs).square().sum()),
    "vmap(jvp)": lambda f: vmap(lambda x: jvp(f, (x,), (x,))),
    "vmap(hessian)": lambda f: vmap(hessian(f)),
    "vmap(jacfwd(jacfwd))": lambda f: vmap(jacfwd(jacfwd(f))),
    "vmap(jacrev)": lambda f: vmap(jacrev(f)),
    "vmap(functionalize)": lambda f: vmap(functionalize(f)),
}
WEIGHT = torch.linspace(-1, 1, 12, dtype=torch.float64).view(4, 3)
CASES = {
    "composite": (
        aten.matmul.default,
        lambda x: (x @ WEIGHT).sin().sum(),
        lambda op, a, b: op(a.aligned(), b.aligned()),
        lambda a, b: (a[..., None] * b).sum(-2),
    ),
    "primitive": (
        aten.tanh.default,
        lambda x: x.tanh().square().sum(),
        pointwise,
        lambda x: 2 * (2 * x).sigmoid() - 1,
    ),
}


def counting(fn, calls):
    return lambda *args, **kwargs: calls.append(None) or fn(*args, **kwargs)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("kind", ["batch rule", "decompose", "intercept"])
@pytest.mark.parametrize("case", CASES)
def test_a_rule_fires_under_every_transform(case, kind, transform):
    op, f, batch_rule, rewritten = CASES[case]
    calls, xs = [], torch.randn(3, 2, 4, dtype=torch.float64)
    wrap = {"batch rule": lambda fn: fn, "decompose": decompose, "intercept": intercept}[kind]
    rule = wrap(counting(batch_rule if kind == "batch rule" else rewritten, calls))
    with batchrules.disabled():
        expected = TRANSFORMS[transform](f)(xs)
    with register(op, rule):
        assert_close(TRANSFORMS[transform](f)(xs), expected)
    assert calls


def test_under_grad_the_value_is_the_rules():
    f = lambda x: F.layer_norm(x, (4,)).sum()
    with register(aten.layer_norm.default, lambda op, x, *_: x.front() * 0 + 7):
        assert vmap(torch.func.grad_and_value(f))(torch.randn(2, 4))[1].tolist() == [28, 28]


@pytest.mark.parametrize("wrap", [lambda fn: fn, decompose, intercept])
def test_a_rule_that_declines_leaves_ours_in_place(wrap):
    lstm, xs, calls = nn.LSTM(3, 4), torch.randn(2, 5, 3), []
    loss = lambda params, x: functional_call(lstm, params, x)[0].sum()
    run = lambda: vmap(grad(loss), in_dims=(None, 0))(dict(lstm.named_parameters()), xs)
    expected = run()
    rule = wrap(counting(lambda *args: NotImplemented, calls))
    with register(aten.lstm.input, rule), batchrules.audit(strict=True):
        assert_close(run(), expected)
    assert calls


def test_the_latest_rule_comes_first_and_each_can_be_removed():
    before, run = batchrules.rules(), lambda: vmap(torch.sin)(torch.zeros(2)).tolist()
    first = register(aten.sin.default, lambda op, x: x.front() + 1)
    second = register("aten::sin", lambda op, x: x.front() + 2)
    assert run() == [2, 2]
    assert batchrules.rules().count(("aten::sin", "user", "Python")) == 2
    with batchrules.disabled():
        assert run() == [0, 0]
    second.remove()
    second.remove()
    assert run() == [1, 1]
    first.remove()
    assert run() == [0, 0] and batchrules.rules() == before


def test_an_intercept_that_calls_its_op_gets_the_next_rule():
    with register(aten.exp.default, intercept(lambda x: x.clamp(max=0).exp())):
        assert grad(torch.exp)(torch.tensor(1.0)) == 0
        assert torch.exp(torch.tensor(1.0)) > 2


@pytest.mark.parametrize("seen_under", [lambda f: f, grad])
def test_the_names_that_an_audit_prints_are_those_that_need_a_rule(seen_under):
    f = lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -8, 7).square().sum()
    xs = torch.randn(3, 5)
    with batchrules.audit() as report:
        vmap(seen_under(f))(xs)
    assert "aten::fake_quantize_per_tensor_affine_cachemask" in report.fallbacks
    registrations = [register(name, pointwise) for name in report.fallbacks]
    try:
        with batchrules.audit(strict=True):
            vmap(seen_under(f))(xs)
            assert_close(vmap(grad(f))(xs), torch.stack([grad(f)(x) for x in xs]))
    finally:
        for each in registrations:
            each.remove()


@pytest.mark.parametrize("op", [aten.matmul.default, aten.tanh.default])
def test_a_decomposition_that_calls_its_op_gets_the_next_rule(op):
    xs = torch.randn(2, 3, 4, 4)
    f = lambda x: x @ x if op is aten.matmul.default else x.tanh()
    with register(op, decompose(lambda *args: op(*args) + 1)):
        assert_close(vmap(vmap(f))(xs), f(xs) + 1)


@pytest.mark.parametrize("inner", [lambda f: f, lambda f: lambda x: torch.func.vjp(f, x)[0]])
@pytest.mark.parametrize("op", [aten.matmul.default, aten.mm.default])
@pytest.mark.parametrize("kind", ["batch rule", "decompose", "intercept"])
def test_a_rule_gets_its_arguments_as_autocast_has_cast_them(kind, op, inner):
    calls, product = [], lambda a, b: (a[..., None] * b[..., None, :, :]).sum(-2)
    rule = {
        "batch rule": counting(lambda op, a, b: product(a.front(), b.front()), calls),
        "decompose": decompose(counting(product, calls)),
        "intercept": intercept(counting(product, calls)),
    }[kind]
    xs = torch.randint(4, (2, 3, 3)).float()
    with register(op, rule), torch.autocast("cpu"):
        assert_close(vmap(inner(lambda x: op(x, x)))(xs), torch.stack([op(x, x) for x in xs]))
    assert calls and torch.is_autocast_cache_enabled()


@pytest.mark.parametrize("inner", [lambda f: f, grad])
@pytest.mark.parametrize(
    ("op", "f"),
    [
        (aten.native_dropout.default, lambda x: torch.native_dropout(x, 0.5, True)[0].sum()),
        (aten.rand_like.default, lambda x: (x * torch.rand_like(x)).sum()),
        (
            aten.binary_cross_entropy_with_logits.default,
            lambda x: F.binary_cross_entropy_with_logits(x, torch.ones(3)),
        ),
    ],
)
def test_a_rule_fires_for_an_op_that_stock_answers_before_its_batch_rule(op, f, inner):
    calls = []
    with register(op, decompose(counting(lambda *args, **kwargs: NotImplemented, calls))):
        vmap(inner(f), randomness="different")(torch.ones(2, 3))
    assert calls


@pytest.mark.parametrize("inner", [lambda f: f, grad])
def test_a_batch_rule_may_not_draw(inner):
    f = vmap(inner(lambda x: F.dropout(x).sum()), randomness="same")
    with register(aten.dropout.default, pointwise), pytest.raises(RuntimeError, match="draws"):
        f(torch.ones(2, 3))


def test_a_batch_rule_on_a_composite_op_can_be_compiled():
    op, f, rule, _ = CASES["composite"]
    xs, calls = torch.randn(3, 2, 4, dtype=torch.float64), []
    expected = vmap(grad(f))(xs)
    with register(op, counting(rule, calls)):
        assert_close(
            torch.compile(vmap(grad(f)), backend="aot_eager", fullgraph=True)(xs), expected
        )
    assert calls


def lstm_rule(op, x, state, weights, *options):
    fold = lambda tensor: tensor.front().transpose(0, 1).flatten(1, 2)
    results = op(fold(x), [fold(each) for each in state], [w.value for w in weights], *options)
    return [Batched(each.unflatten(1, (x.batch_size, x.shape[1])), 1) for each in results]


def test_a_batch_rule_takes_lists_and_returns_several_results():
    lstm, calls = nn.LSTM(2, 3).double(), []
    with register(aten.lstm.input, counting(lstm_rule, calls)):
        assert_vmap_matches_loop(lstm, torch.randn(3, 2, 2, dtype=torch.float64))
    assert calls


def test_a_composite_backward_op_gets_what_a_finished_vjp_saved():
    f = lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -8, 7)
    name = "aten::fake_quantize_per_tensor_affine"
    with (
        register(name, pointwise),
        register(f"{name}_cachemask", pointwise),
        register(f"{name}_cachemask_backward", lambda op, g, mask: op(g.front(), mask.front())),
    ):
        assert_vmap_matches_loop(f, torch.tensor([0.3, 0.7, -0.8, 2.0]))


def test_a_batch_rule_works_in_place():
    calls, x = [], torch.randn(3, dtype=torch.float64)
    with register(aten.mul_.Tensor, counting(pointwise, calls)):
        assert_vmap_matches_loop(lambda x, y: x.clone().mul_(y), x, x + 1)
    assert calls


@pytest.mark.parametrize(
    ("op", "f", "rule", "message"),
    [
        (aten.sin.default, torch.sin, lambda op, x: x.value.sum(0), r"\(3, 3\), but dim 0 must"),
        (aten.sin.default, torch.sin, lambda op, x: x.value.sum(), "must be the batch, of size 2"),
        (aten.sin.default, torch.sin, lambda op, x: Batched(x.value, 3), "dim 3 must be the batch"),
        (aten.sin.default, torch.sin, lambda op, x: None, "return NotImplemented"),
        (aten.frexp.Tensor, torch.frexp, lambda op, x: x.front(), "2 results, but returned 1"),
        (aten.sin_.default, torch.sin_, lambda op, x: x.front().sin(), "must write to its first"),
        (
            aten.mul_.Tensor,
            lambda x: torch.ones(3, 3).mul_(x),
            lambda op, x, y: op(x.front(), y.front()),
            "a tensor that is not batched",
        ),
        (
            aten.matmul.default,
            grad(lambda x: (x @ x).sum()),
            lambda op, a, b: op(a.front(), b.front())[:, :1],
            r"shape \(1, 3\) for each example, but the op's result has shape \(3, 3\)",
        ),
    ],
)
def test_a_mistake_in_a_batch_rule_is_named(op, f, rule, message):
    with register(op, rule), pytest.raises(RuntimeError, match=message):
        vmap(f)(torch.ones(2, 3, 3))


@pytest.mark.parametrize(
    ("op", "rule", "error", "message"),
    [
        ("aten::sinn", pointwise, ValueError, "no op 'aten::sinn'. Did you mean .*aten::sin"),
        ("aten::mul", pointwise, ValueError, "has several: .*aten::mul.Tensor"),
        (aten.mul, pointwise, TypeError, "one overload"),
        (aten.sin.default, 3, TypeError, "rule must be"),
        (aten.sin.default, intercept(3), TypeError, "rule must be"),
        (aten.reshape.default, pointwise, ValueError, r"shares memory.*decompose\(fn\)"),
        (aten.zeros.default, pointwise, ValueError, r"takes no tensor.*intercept\(fn\)"),
        (aten.cat.default, pointwise, ValueError, "list of tensors, which pointwise does not"),
    ],
)
def test_a_rule_that_cannot_work_is_refused_and_changes_nothing(op, rule, error, message):
    before = batchrules.rules()
    with pytest.raises(error, match=message):
        register(op, rule)
    assert batchrules.rules() == before
