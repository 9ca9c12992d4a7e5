"""Recurrent modules under transforms, against plain autograd on stock torch."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rnn_checks import (
    EXACT,
    F64,
    autograd,
    check_gradients,
    check_linearize,
    loop,
    loss_of,
    perturbed_batch,
    run,
    stock,
)
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian
from torch.func import (
    functionalize,
    grad,
    jacfwd,
    jacrev,
    jvp,
    vjp,
    vmap,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

pytestmark = [
    pytest.mark.usefixtures("no_fallback"),
    pytest.mark.filterwarnings("ignore:LSTM with projections"),
]

KINDS = {
    "lstm": nn.LSTM,
    "projected": lambda i, h, **kw: nn.LSTM(i, h, proj_size=(h + 1) // 2, **kw),
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": lambda i, h, **kw: nn.RNN(i, h, nonlinearity="relu", **kw),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def arguments(module, steps=4, batch=2):
    """The parameters, an input and an initial state."""
    params = {name: p.detach() for name, p in module.named_parameters()}
    shape = (batch, steps) if module.batch_first else (steps, batch)
    x = torch.randn(*shape, module.input_size, dtype=module.weight_ih_l0.dtype)
    return params, x, tree_map(torch.randn_like, module(x)[1])


@each_kind
@pytest.mark.parametrize("in_dims", list(itertools.product([0, None], repeat=3))[:-1], ids=str)
def test_any_mix_of_batched_weights_input_and_state_matches_the_loop(kind, in_dims):
    module = KINDS[kind](3, 5, num_layers=2, bidirectional=True, dtype=F64)
    args = arguments(module)
    check_gradients(module, args, in_dims)
    args = [a if d is None else perturbed_batch(a, 3) for a, d in zip(args, in_dims, strict=True)]
    f = lambda *args: run(module, *args)
    assert_close(vmap(f, in_dims)(*args), stock(loop(f, in_dims), *args), **EXACT)


@pytest.mark.vector_kernel
@given(
    kind=st.sampled_from(list(KINDS)),
    sizes=st.tuples(st.integers(1, 9), st.integers(2, 90)),
    options=st.fixed_dictionaries(
        dict.fromkeys(["bias", "batch_first", "bidirectional"], st.booleans())
        | {"num_layers": st.integers(1, 3), "dtype": st.sampled_from([torch.float32, F64])}
    ),
    extent=st.tuples(st.integers(1, 5), st.sampled_from([1, 2, 5, 29])),
    size=st.integers(1, 4),
    with_state=st.booleans(),
    threads=st.integers(1, 3),
)
def test_gradients_match_for_any_options(kind, sizes, options, extent, size, with_state, threads):
    module = KINDS[kind](*sizes, **options)
    args = arguments(module, *extent)[: 2 + with_state]
    tolerance = EXACT if options["dtype"] == F64 else {"rtol": 1e-3, "atol": 2e-3}
    torch.set_num_threads(threads)
    try:
        check_gradients(module, args, (None, 0, 0)[: len(args)], size, **tolerance)
    finally:
        torch.set_num_threads(1)


@each_kind
def test_one_batched_weight_among_shared_ones(kind):
    module = KINDS[kind](2, 3, dtype=F64)
    params, x, _ = arguments(module)
    for name in params:
        f = lambda w, name=name: loss_of(module)(params | {name: w}, x)
        ws = perturbed_batch(params[name], 2)
        assert_close(vmap(grad(f))(ws), stock(loop(autograd(f), [0]), ws)[0], **EXACT)


@each_kind
@pytest.mark.parametrize("outer", [(0, None), (None, 0), (0, 0)], ids=str)
@pytest.mark.parametrize("inner", [(0, None), (None, 0)], ids=str)
def test_vmaps_nest_around_and_inside_grad(kind, outer, inner):
    module = KINDS[kind](2, 3, dtype=F64)
    args = arguments(module)[:2]
    for dims, size in [(inner, 2), (outer, 3)]:
        args = [
            a if d is None else perturbed_batch(a, size) for a, d in zip(args, dims, strict=True)
        ]
    loss = loss_of(module)
    got = vmap(vmap(grad(loss, (0, 1)), inner), outer)(*args)
    assert_close(got, stock(loop(loop(autograd(loss), inner), outer), *args), **EXACT)
    total = lambda mapper: lambda *args: mapper(loss, inner)(*args).square().sum()
    got = vmap(grad(total(vmap), (0, 1)), outer)(*args)
    assert_close(got, stock(loop(autograd(total(loop)), outer), *args), **EXACT)


@each_kind
def test_the_batch_dim_may_lie_anywhere_in_an_input_without_its_own_batch(kind):
    module = KINDS[kind](2, 3, dtype=F64)
    xs = torch.randn(3, 4, 2, dtype=F64)
    for dim in (1, 2):
        assert_close(vmap(module, dim)(xs.movedim(0, dim)), stock(loop(module, [0]), xs), **EXACT)


@pytest.mark.vector_kernel
@each_kind
@pytest.mark.parametrize("batched", [0, 1])
def test_an_empty_batch_gives_empty_gradients(kind, batched):
    module = KINDS[kind](2, 3)
    params, x, _ = arguments(module)
    args, in_dims = [params, x], [None, None]
    args[batched], in_dims[batched] = perturbed_batch(args[batched], 0), 0
    f = grad(lambda *args: run(module, *args)[0].sum(), (0, 1))
    assert_close(vmap(f, tuple(in_dims))(*args), perturbed_batch((params, x), 0))


@pytest.mark.vector_kernel
@each_kind
def test_no_sequences_give_zero_weight_gradients(kind):
    module = KINDS[kind](2, 3)
    params = arguments(module)[0]
    got = grad(lambda p: run(module, p, torch.zeros(4, 0, 2))[0].sum())(params)
    assert_close(got, tree_map(torch.zeros_like, params))


def flat_problem(kind, dtype=F64, **options):
    """A function of one vector that holds all parameters, the input and the state."""
    module = KINDS[kind](1, 2, dtype=dtype, **options)
    args = arguments(module, steps=3)
    leaves = tree_leaves(args)

    def outputs(flat):
        pieces = iter(flat.split([t.numel() for t in leaves]))
        results = run(module, *tree_map(lambda t: next(pieces).reshape(t.shape), args))
        return torch.cat([y.flatten() for y in tree_leaves(results)])

    return outputs, torch.cat([t.detach().flatten() for t in leaves])


def restricted(kind, dims=3):
    """A scalar function on a random subspace of the flat problem, and a point of it."""
    outputs, flat = flat_problem(kind, bidirectional=True)
    basis = torch.randn(len(flat), dims, dtype=F64)
    return lambda u: outputs(flat + basis @ u).sin().sum(), torch.zeros(dims, dtype=F64)


def stock_derivative(f, x, order):
    for _ in range(order):
        f = lambda x, f=f: jacobian(f, x, create_graph=True)
    return stock(f, x).detach()


@each_kind
@pytest.mark.parametrize("order", [1, 2, 3])
def test_every_mix_of_forward_and_reverse_gives_the_derivative(kind, order):
    f, x = restricted(kind, dims=2)
    expected = stock_derivative(f, x, order)
    assert expected.abs().min() > 0
    for transforms in itertools.product([jacrev, jacfwd], repeat=order):
        g = f
        for transform in transforms:
            g = transform(g)
        assert_close(g(x), expected, **EXACT, msg=lambda m, t=transforms: f"{t}: {m}")


@each_kind
def test_per_sample_gradients_can_be_differentiated_by_plain_autograd(kind):
    module = KINDS[kind](2, 3, dtype=F64)
    params, x, _ = arguments(module)
    loss, xs = loss_of(module), perturbed_batch(x, 3)

    def penalty(params, xs):
        return sum(g.pow(3).sum() for g in vmap(grad(loss), (None, 0))(params, xs).values())

    def reference(params, xs):
        rows = [
            torch.autograd.grad(loss(params, x), params.values(), create_graph=True) for x in xs
        ]
        return sum(g.pow(3).sum() for g in tree_leaves(rows))

    expected = stock(autograd(reference), params, xs)
    assert_close(autograd(penalty)(params, xs), expected, **EXACT)
    assert_close(grad(penalty, (0, 1))(params, xs), expected, **EXACT)
    tangents = tree_map(torch.randn_like, (params, xs))
    slope = sum(map(torch.sum, tree_leaves(tree_map(torch.mul, expected, tangents))))
    assert_close(jvp(penalty, (params, xs), tangents)[1], slope, **EXACT)


@each_kind
def test_a_pullback_can_be_differentiated_after_its_transform_has_ended(kind):
    outputs, flat = flat_problem(kind)
    y, pullback = vjp(outputs, flat)
    expected = stock(jacobian, outputs, flat).T
    for transform in (jacrev, jacfwd):
        assert_close(transform(pullback)(y)[0], expected, **EXACT)


@each_kind
def test_dual_tensors_and_the_older_vmap_reach_through_a_transform(kind):
    f, x = restricted(kind)
    expected = stock_derivative(f, x, 2)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        assert_close(forward_ad.unpack_dual(grad(f)(dual)).tangent, expected.sum(1), **EXACT)
    assert_close(hessian(lambda x: vmap(f)(x[None])[0], x, vectorize=True), expected, **EXACT)


@pytest.mark.vector_kernel
@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_jacrev_works_under_no_grad(kind, dtype):
    outputs, flat = flat_problem(kind, dtype, num_layers=2)
    expected = stock(jacobian, outputs, flat)
    with torch.no_grad():
        assert_close(jacrev(outputs)(flat), expected)


@each_kind
def test_linearize_gives_a_layers_derivative_on_every_call(kind):
    check_linearize(*flat_problem(kind, torch.float32, bidirectional=True))


@each_kind
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("create_graph", [False, True])
def test_an_eager_forward_takes_a_batched_backward(kind, bias, create_graph):
    module = KINDS[kind](2, 3, num_layers=2, bidirectional=True, bias=bias)
    args = tree_map(lambda t: t.detach().requires_grad_(), arguments(module))
    for y in tree_leaves(run(module, *args)):

        def pull(v, y=y, **options):
            options |= {"retain_graph": True, "create_graph": create_graph}
            return torch.autograd.grad(y, tree_leaves(args), v, **options)

        vs = torch.randn(3, *y.shape)
        expected = stock(loop(pull, [0]), vs)
        assert_close(vmap(pull)(vs), expected)
        assert_close(pull(vs, is_grads_batched=True), expected)


@each_kind
def test_dropout_follows_the_randomness_of_vmap(kind):
    module = KINDS[kind](2, 16, num_layers=3, dropout=0.5, batch_first=True, dtype=F64)
    params, x, _ = arguments(module)
    loss, twins = loss_of(module), x.expand(2, *x.shape)
    per_sample = lambda mode: vmap(grad(loss), (None, 0), randomness=mode)(params, twins)
    with pytest.raises(RuntimeError, match="randomness"):
        per_sample("error")
    assert not torch.equal(*per_sample("different")["weight_hh_l2"])
    torch.manual_seed(1)
    expected = stock(autograd(loss), params, x)[0]
    torch.manual_seed(1)
    assert_close(per_sample("same"), tree_map(lambda g: torch.stack([g, g]), expected), **EXACT)
    module.eval()
    check_gradients(module, (params, x), (None, 0))


@each_kind
def test_complex_layers_match_the_loop(kind):
    """They take the plain ops that devices other than the CPU do."""
    if kind == "relu":
        pytest.skip("relu is not defined on complex numbers")
    module = KINDS[kind](2, 3, bidirectional=True, dtype=torch.complex128)
    check_gradients(module, tree_map(lambda t: t / 2, arguments(module)), (None, 0, 0))


@each_kind
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_stays_close_to_float64(kind, dtype):
    module = KINDS[kind](2, 3, dtype=dtype)
    params, x, _ = arguments(module)
    f, xs = lambda *args: run(module, *args)[0].sum(), perturbed_batch(x, 3)
    got = vmap(grad(f), (None, 0))(params, xs)
    expected = stock(loop(autograd(f), (None, 0)), *tree_map(torch.Tensor.double, (params, xs)))[0]
    eps = 4 * torch.finfo(dtype).eps
    assert_close(got, tree_map(lambda t: t.to(dtype), expected), rtol=eps, atol=eps)


@each_kind
@pytest.mark.parametrize("onednn", [True, False])
def test_autocast_gives_the_dtypes_of_stock(kind, onednn, monkeypatch):
    if onednn and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("stock's LSTM cannot run in bfloat16 on this CPU")
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    module = KINDS[kind](2, 3, num_layers=2)
    params, x, _ = arguments(module)
    xs, f = perturbed_batch(x, 3), lambda *args: run(module, *args)[0].sum()
    with torch.autocast("cpu"):
        got = vmap(module)(xs), vmap(grad(f), (None, 0))(params, xs)
        expected = stock(loop(module, [0]), xs), stock(loop(autograd(f), (None, 0)), params, xs)[0]
    assert_close(got, expected, rtol=0.05, atol=0.05)


@pytest.mark.vector_kernel
@each_kind
def test_a_nan_stays_in_its_own_example(kind):
    module = KINDS[kind](2, 3, bidirectional=True, dtype=F64)
    params, x, _ = arguments(module)
    xs, loss = perturbed_batch(x, 3), loss_of(module)
    xs[1, 2, 0, 0] = torch.nan
    got = vmap(grad(loss), (None, 0))(params, xs)
    assert_close(got, stock(loop(autograd(loss), (None, 0)), params, xs)[0], equal_nan=True)
    assert all(g[::2].isfinite().all() for g in got.values())


@each_kind
def test_the_output_has_stocks_strides_and_may_be_changed_in_place(kind):
    module = KINDS[kind](2, 3, batch_first=True, dtype=F64)
    params, x, _ = arguments(module)
    strides = module(x)[0].stride()

    def f(params, x):
        y, state = run(module, params, x)
        assert y.stride() == strides
        return y.mul_(3).sin().sum() + tree_leaves(state)[0].sum()

    xs = perturbed_batch(x, 2)
    expected = stock(loop(autograd(f), (None, 0)), params, xs)[0]
    assert_close(vmap(grad(f), (None, 0))(params, xs), expected, **EXACT)


@pytest.mark.parametrize("kind", ["projected", "gru"])
@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_a_traced_graph_gives_the_same_gradients(kind, mode):
    module = KINDS[kind](2, 3, bidirectional=True, dtype=F64)
    params, x, _ = arguments(module, steps=5, batch=1)

    def pull(params, x):
        y, pullback = vjp(lambda params: run(module, params, x)[0], params)
        return pullback(y)

    f = lambda params, xs: vmap(pull, (None, 0))(params, xs)
    graph = make_fx(functionalize(f), tracing_mode=mode)(params, perturbed_batch(x, 7))
    xs = perturbed_batch(x, 7) if mode == "real" else torch.randn(4, 9, 1, 2, dtype=F64)
    assert_close(graph(params, xs), f(params, xs), **EXACT)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_per_sample_gradients_match_the_loop(fullgraph):
    module = nn.LSTM(2, 3, dtype=F64)
    params, x, state = arguments(module)

    def f(params, x):
        if not fullgraph:  # Dynamo does not trace the module
            return run(module, params, x)[0].sin().sum()
        return torch.lstm(x, state, [*params.values()], True, 1, 0, True, False, False)[0].sum()

    xs = perturbed_batch(x, 3)
    compiled = torch.compile(vmap(grad(f), (None, 0)), backend="aot_eager", fullgraph=fullgraph)
    assert_close(compiled(params, xs), stock(loop(autograd(f), (None, 0)), params, xs)[0], **EXACT)


@each_kind
def test_eager_or_merely_functionalized_code_does_not_reach_our_op(kind):
    module, x = KINDS[kind](2, 3), torch.randn(4, 2, 2)
    assert_close(module(x), stock(module, x), rtol=0, atol=0)
    assert "batchrules" not in make_fx(module)(x).code
    assert "batchrules" not in make_fx(functionalize(module))(x).code


def test_bad_arguments_are_named():
    module = nn.GRU(2, 3)
    weights, xs, h = module._flat_weights, torch.randn(5, 4, 1, 2), torch.zeros(1, 1, 3)
    gru = lambda xs, h, w: vmap(lambda x: torch.gru(x, h, w, True, 1, 0, False, False, False))(xs)
    for args, message in [
        ((xs[:, :0], h, weights), "input has no time steps"),
        ((xs[:, 0], h, weights), "input must have 3 dims"),
        ((xs, h.expand(2, 1, 3), weights), "hx has shapes"),
        ((xs, h.expand(1, 2, 3), weights), r"h0 has shape \[2, 3\].* \[1, 3\]"),
        ((xs, h.double(), weights), "h0 is double"),
        ((xs, h, weights[:3]), "params has 3 tensors"),
        ((xs, h, weights[:3] + weights[:1]), "b_hh has shape"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            gru(*args)
