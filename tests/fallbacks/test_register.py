import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, functionalize, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

import batchrules
from batchrules.fallbacks import decompose, intercept, pointwise, register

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


def test_a_batch_rule_that_draws_cannot_borrow_a_derivative():
    rule = lambda op, x, *rest: op(x.front(), *rest)
    f = vmap(grad(lambda x: F.dropout(x).sum()), randomness="different")
    with register(aten.dropout.default, rule), pytest.raises(RuntimeError, match="draws random"):
        f(torch.ones(2, 3))


@pytest.mark.parametrize(
    ("op", "rule", "error", "message"),
    [
        ("aten::sinn", pointwise, ValueError, "no op 'aten::sinn'. Did you mean .*aten::sin"),
        ("aten::mul", pointwise, ValueError, "has several: .*aten::mul.Tensor"),
        (aten.mul, pointwise, TypeError, "one overload"),
        (aten.sin.default, 3, TypeError, "rule must be"),
        (aten.sin.default, intercept(3), TypeError, "rule must be"),
        (aten.reshape.default, pointwise, ValueError, r"shares memory.*decompose\(fn\)"),
    ],
)
def test_a_rule_that_cannot_work_is_refused_and_changes_nothing(op, rule, error, message):
    before = batchrules.rules()
    with pytest.raises(error, match=message):
        register(op, rule)
    assert batchrules.rules() == before
