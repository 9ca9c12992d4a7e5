import functools

import pytest
import torch
from loop_checks import (
    SIGNS,
    Counted,
    assert_same,
    branch,
    check,
    check_gradients,
    looped,
    signed,
    unbatchable,
)
from torch import nn
from torch.autograd import forward_ad
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, jvp
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import batchrules

LENGTHS = torch.tensor([1, 3, 3, 1, 3, 1])


def halves(x, n):
    while n > 0:
        x, n = x.sin() / 2, n - 1
    return x


@pytest.mark.parametrize(
    "f",
    [
        pytest.param(lambda x, n: branch(x), id="if"),
        pytest.param(halves, id="while"),
        pytest.param(lambda x, n: x ** n.item(), id="item"),
        pytest.param(lambda x, n: x * float(n / 2), id="float"),
        pytest.param(lambda x, n: x[:n].sum(), id="slice"),
        pytest.param(lambda x, n: sum(x[i] for i in range(n)), id="range"),
        pytest.param(lambda x, n: x[0] * torch.arange(n).sum(), id="arange"),
        pytest.param(lambda x, n: x[0] * torch.ones(n, 2).sum(), id="size"),
        pytest.param(lambda x, n: x[(torch.arange(4) < n).nonzero()].sum(), id="nonzero"),
        pytest.param(lambda x, n: x * len(torch.arange(4).clamp(max=n).unique()), id="unique"),
        pytest.param(lambda x, n: max(x[0], -x[0]), id="max"),
    ],
)
def test_code_that_looks_at_a_value_gives_the_loops_result(f):
    check_gradients(f, signed(4), LENGTHS, splits=1)


def test_packed_sequences_may_have_different_lengths():
    rnn = nn.GRU(2, 3, batch_first=True).double()

    def f(x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(rnn(packed)[0], batch_first=True, total_length=4)[0]

    xs, lengths = signed(2, 4, 2), torch.stack([LENGTHS, 5 - LENGTHS], 1)
    run = lambda vmap: backward(lambda xs: vmap(f)(xs, lengths))(xs)
    with batchrules.audit(strict=True):
        actual, inside = (
            run(batchrules.vmap),
            batchrules.vmap(grad(lambda *args: f(*args).square().sum()))(xs, lengths),
        )
    assert_same(actual, run(looped))
    assert_same(inside, actual[0])


def test_code_that_needs_no_split_runs_once():
    check_gradients(lambda x: branch(x.abs()), signed(3), calls=1)


@pytest.mark.parametrize("chunk_size", [None, 1, 4, 100])
@pytest.mark.parametrize("step", [torch.sin, branch, unbatchable])
def test_dims_pytrees_and_keywords_are_those_of_torch_vmap(step, chunk_size):
    def f(tree, shared, name, *, scale):
        x, (y,) = step(tree["x"]), tree["y"]
        return {name: x * y * scale, "rest": (x.sum(), shared * 2)}

    xs, ys, shared = signed(2, 3), signed(3), torch.randn(2)
    dims = ({"x": -1, "y": [1]}, None, None), {"z": 1, "rest": (-1, None)}
    with batchrules.audit():
        mapped = batchrules.vmap(f, *dims, chunk_size=chunk_size)
        actual = mapped({"x": xs.movedim(0, -1), "y": [ys.T]}, shared, "z", scale=shared[0])
    stepped = looped(step)(xs)
    z = (stepped * ys[:, None] * shared[0]).movedim(0, 1)
    assert_same(actual, {"z": z, "rest": (stepped.sum((1, 2)), shared * 2)})


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"func": 1}, TypeError, "callable"),
        ({"chunk_size": 0}, ValueError, "at least 1"),
        ({"chunk_size": 2.0}, TypeError, "int or None"),
        ({"randomness": "yes"}, RuntimeError, "randomness"),
        ({"out_dims": "0"}, ValueError, "out_dims"),
        ({"out_dims": (0, 0)}, ValueError, "out_dims"),
        ({"in_dims": (0, 0)}, ValueError, "in_dims"),
        ({"in_dims": 2}, ValueError, "in_dim"),
    ],
)
def test_a_bad_option_is_named(options, kind, message):
    with pytest.raises(kind, match=message):
        batchrules.vmap(**{"func": torch.sin, **options})(signed(3))


@pytest.mark.parametrize("args", [(), (1,), (torch.ones(()),), (SIGNS, 1), (SIGNS, LENGTHS[:2])])
def test_arguments_must_be_batches_of_one_size(args):
    with pytest.raises(ValueError, match="vmap"):
        batchrules.vmap(lambda *_: SIGNS)(*args)


@pytest.mark.parametrize("func", [torch.tanh, nn.Tanh(), functools.partial(torch.tanh)])
def test_any_callable_will_do(func):
    xs = signed(3)
    assert_same(batchrules.vmap(func)(xs), xs.tanh())


def mixed(x):
    """Needs a split, a selection by a mask, a gather and a write into a fresh tensor."""
    out = torch.zeros(3, dtype=x.dtype)
    out[x.argmax()] = x[x.abs() > 0.5].square().sum() * x[x.argmin()]
    return branch(x) * (out + 1)


def forward_mode(f):
    def run(x):
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))))

    return run


def backward(f):
    def run(x):
        x = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(f(x).square().sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), x)

    return run


def checkpointed(reentrant, f):
    def run(x):
        x = x.clone().requires_grad_()
        checkpoint(f, x, use_reentrant=reentrant).square().sum().backward()
        return x.grad

    return run


def autocast(f):
    return torch.autocast("cpu")(lambda x: f(x.float() @ torch.eye(3)) @ torch.eye(3).flip(0))


TRANSFORMS = {
    "grad": lambda f: grad(lambda x: f(x).square().sum()),
    "jacrev": jacrev,
    "jacfwd": jacfwd,
    "jvp": lambda f: lambda x: jvp(f, (x,), (x.cos(),)),
    "hessian": lambda f: hessian(lambda x: f(x).square().sum()),
    "autocast": autocast,
    "no_grad": torch.no_grad(),
    "inference_mode": torch.inference_mode(),
}
OUTSIDE_ONLY = {
    "forward_ad": forward_mode,
    "backward": backward,
    "checkpoint": functools.partial(checkpointed, False),
    "reentrant checkpoint": functools.partial(checkpointed, True),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_works_around_a_transform(name):
    check(TRANSFORMS[name](mixed), signed(3), splits=1)


@pytest.mark.parametrize("name", TRANSFORMS | OUTSIDE_ONLY)
def test_it_works_inside_a_transform(name):
    transform, xs = (TRANSFORMS | OUTSIDE_ONLY)[name], signed(3)
    with batchrules.audit(strict=True):
        actual = transform(batchrules.vmap(lambda x: mixed(x)))(xs)
    assert_same(actual, transform(looped(mixed))(xs))


@pytest.mark.parametrize("name", TRANSFORMS | OUTSIDE_ONLY)
def test_its_loop_works_inside_a_transform(name):
    transform, xs = (TRANSFORMS | OUTSIDE_ONLY)[name], signed(3)
    f = lambda x: mixed(x) * x[0].item()
    with batchrules.audit() as report:
        actual = transform(batchrules.vmap(f))(xs)
    assert_same(actual, transform(looped(f))(xs))
    assert report.loops


@pytest.mark.parametrize("f", [branch, mixed])
def test_it_works_with_functionalize(f):
    def edits(x):
        y = x.clone()
        y[:1].mul_(2)
        return f(y)

    xs = signed(3)
    with batchrules.audit():
        assert_same(functionalize(batchrules.vmap(edits))(xs), looped(edits)(xs))
        assert_same(batchrules.vmap(functionalize(edits))(xs), looped(edits)(xs))


@pytest.mark.parametrize(
    ("outer", "inner", "signs"),
    [
        (batchrules.vmap, batchrules.vmap, SIGNS[:, None] * SIGNS),
        (batchrules.vmap, torch.vmap, SIGNS[:, None]),
        (torch.vmap, batchrules.vmap, SIGNS),
    ],
)
@pytest.mark.parametrize("transform", [lambda f: f, jacrev])
def test_it_nests(outer, inner, signs, transform):
    xs = signed(6, 3).abs() * signs[..., None]
    f = transform(lambda x: branch(x) * x[x.argmax()] + x[x.abs() > 0.5].sum())
    if inner is torch.vmap or outer is torch.vmap:
        f = transform(branch)
    with batchrules.audit(strict=True):
        actual = outer(inner(f))(xs)
    assert_same(actual, looped(looped(f))(xs))


def test_nested_examples_may_write_into_one_fresh_tensor():
    def f(x, y):
        out = torch.zeros(2, 3, dtype=x.dtype)
        out[0], out[1] = x, y
        return out

    xs, ys = signed(3), signed(3)
    pairs = lambda vmap: vmap(lambda x: vmap(lambda y: f(x, y))(ys))(xs)
    with batchrules.audit(strict=True):
        assert_same(pairs(batchrules.vmap), pairs(looped))


def test_an_outer_torch_vmap_still_needs_agreement():
    with pytest.raises(RuntimeError, match=r"disagree.*batchrules\.vmap"):
        torch.vmap(batchrules.vmap(branch))(signed(2, 3))


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_records_code_without_branches(mode):
    graph = make_fx(batchrules.vmap(lambda x: x.sin()), tracing_mode=mode)(signed(3))
    xs = signed(3)
    assert_same(graph(xs), xs.sin())


@pytest.mark.parametrize("inside", [False, True])
def test_make_fx_never_records_an_answer(inside):
    trace = lambda f: lambda x: make_fx(f)(x)(x)
    f = trace(batchrules.vmap(branch))
    with pytest.raises(RuntimeError, match="data-dependent"):
        (batchrules.vmap(f) if inside else f)(signed(2, 3).abs())


def test_fullgraph_compiles_code_without_branches():
    f = lambda xs: batchrules.vmap(lambda x: x.sin() * 2)(xs) + 1
    xs = signed(3)
    assert_same(torch.compile(f, backend="aot_eager", fullgraph=True)(xs), xs.sin() * 2 + 1)


@pytest.mark.parametrize(
    "build",
    [
        lambda compile, f: compile(batchrules.vmap(f)),
        lambda compile, f: compile(lambda xs: batchrules.vmap(f)(xs * 1) * 1),
        lambda compile, f: batchrules.vmap(compile(f)),
    ],
)
@pytest.mark.parametrize("f", [branch, mixed, lambda x: x * int(x[0].sign())])
def test_compile_never_keeps_an_answer(build, f):
    torch.compiler.reset()
    compiled = build(functools.partial(torch.compile, backend="aot_eager"), f)
    for xs in (signed(3).abs(), -signed(3).abs(), signed(3)):
        with batchrules.audit():
            assert_same(compiled(xs), looped(f)(xs))


def test_compile_edits_a_shared_tensor_as_a_loop_does():
    count = torch.zeros(())
    with batchrules.audit():
        torch.compile(batchrules.vmap(lambda x: x + count.add_(1)), backend="eager")(signed(3))
    assert count == 6


@pytest.mark.parametrize("f", [torch.sin, branch, mixed, lambda x: x * x.tolist()[0]])
def test_it_is_right_with_the_rules_off(f):
    xs = signed(3)
    with batchrules.disabled(), batchrules.audit():
        assert_same(batchrules.vmap(f)(xs), looped(f)(xs))


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("f", [branch, mixed])
def test_an_empty_batch_gives_no_rows(f, chunk_size):
    assert batchrules.vmap(f, out_dims=1, chunk_size=chunk_size)(signed(3)[:0]).shape == (3, 0)


def test_an_empty_batch_cannot_loop():
    with pytest.raises(RuntimeError, match="batch is empty"):
        batchrules.vmap(unbatchable)(signed(3)[:0])


def test_a_batch_of_one_needs_no_split():
    check_gradients(mixed, signed(3)[:1], splits=0)


def test_a_later_call_skips_what_the_first_had_to_learn():
    f = Counted(lambda x: torch.zeros(3, dtype=x.dtype).add_(x))
    for calls in (2, 3):
        xs = signed(3)
        assert_same(batchrules.vmap(f)(xs), xs)
        assert f.calls == calls
