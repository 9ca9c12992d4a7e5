from functools import partial

import pytest
import torch
from attention_reference import gradients, plain, qkv, rnd, sdpa
from torch.func import grad, hessian, jacrev, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import batchrules
from batchrules.testing import assert_vmap_matches_loop

pytestmark = pytest.mark.usefixtures("no_fallback")
aten = torch.ops.aten
FORWARD = "aten::_scaled_dot_product_flash_attention_for_cpu"


def with_an_empty_row(*lead):
    mask = torch.rand(*lead, 3, 5) < 0.7
    mask[..., 1, :] = False
    return mask


def ops_of(run):
    with torch.autograd.profiler.profile() as profile:
        run()
    return [event.name for event in profile.function_events]


CASES = {
    "plain": lambda: (qkv(2, 2), {}),
    "causal": lambda: (qkv(2, 2), {"is_causal": True, "scale": 0.3}),
    "grouped": lambda: (qkv(2, 4, groups=2), {"enable_gqa": True}),
    "bool mask": lambda: ([*qkv(2, 2), with_an_empty_row(2, 1)], {}),
    "float mask": lambda: ([*qkv(2, 2), rnd(3, 5)], {}),
    "padding mask": lambda: ([*qkv(2, 2), rnd(2, 1, 1, 5)], {}),
    "3-D mask": lambda: ([*qkv(2, 2), rnd(2, 3, 5)], {}),
    "no heads": lambda: (qkv(), {}),
    "no batch": lambda: ([*qkv(4, groups=1), with_an_empty_row()], {"enable_gqa": True}),
    "five dims": lambda: ([*qkv(2, 3, 2), with_an_empty_row(3, 1)], {}),
    "broadcast keys": lambda: (qkv(2, 2, groups=1), {}),
    "narrow values": lambda: ([*qkv(2, 2)[:2], rnd(2, 2, 5, 2)], {}),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_the_loop(case):
    args, options = CASES[case]()
    assert_vmap_matches_loop(partial(sdpa, **options), *args)


def derivative(mode, f, xs):
    """A function of the same arguments: one derivative of f along a fixed direction."""
    generator = torch.Generator().manual_seed(0)
    like = lambda tensors: tuple(rnd(x.shape, generator=generator) for x in tensors)
    if mode == "f":
        tangents = like(xs)
        return lambda *args: jvp(f, args, tangents)[1]
    return grad(lambda *args: sum(y.sin().sum() for y in f(*args)), tuple(range(len(xs))))


@pytest.mark.parametrize("case", ["causal", "grouped", "bool mask", "padding mask", "five dims"])
@pytest.mark.parametrize("modes", ["f", "r", "ff", "fr", "rf", "rr", "rrr", "rfr", "frf"])
def test_derivatives_of_every_order_follow_the_definition(case, modes):
    args, options = CASES[case]()
    xs = [x for x in args if x.is_floating_point()]
    batch = [torch.stack([x, x.flip(-1)]) for x in xs]

    def derived(attention):
        f = lambda *floats: (attention(*floats, *args[len(xs) :], **options),)
        for mode in modes:
            f = derivative(mode, f, xs)
        return f

    expected = [derived(plain)(*row) for row in zip(*batch, strict=True)]
    assert_close(derived(sdpa)(*xs), expected[0])
    assert_close(vmap(derived(sdpa))(*batch), list(map(torch.stack, zip(*expected, strict=True))))


@pytest.mark.parametrize("argnum", range(4))
def test_hessian_in_one_argument_alone(argnum):
    args = *qkv(1, 2), rnd(3, 5)
    loss = lambda attention: lambda *xs: attention(*xs).sin().sum()
    expected = hessian(loss(plain), argnum)(*args)
    assert_close(hessian(loss(sdpa), argnum)(*args), expected)
    assert_close(jacrev(jacrev(loss(sdpa), argnum), argnum)(*args), expected)


def test_plain_autograd_around_vmap_reaches_a_mask_that_hides_its_need_for_grad():
    args = [x.requires_grad_() for x in (*qkv(2, 1, 2), rnd(2, 3, 5))]
    assert torch.autograd.gradcheck(vmap(sdpa), args, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(
        vmap(sdpa), args, fast_mode=True, check_fwd_over_rev=True, check_batched_grad=True
    )


@pytest.mark.parametrize("case", ["plain", "causal", "grouped", "bool mask", "no batch"])
def test_per_sample_gradients_call_each_fused_kernel_once(case):
    args, options = CASES[case]()
    batch = [torch.stack([x] * 3) for x in args]
    ops = ops_of(lambda: vmap(gradients(partial(sdpa, **options)))(*batch))
    assert ops.count(FORWARD) == ops.count(FORWARD + "_backward") == 1
    assert "aten::bmm" not in ops


def test_sdpa_kernel_still_selects_math():
    with sdpa_kernel(SDPBackend.MATH):
        assert FORWARD not in ops_of(lambda: vmap(sdpa)(*qkv(3, 1, 2)))


def test_eager_attention_is_stock():
    out = sdpa(*(x.requires_grad_() for x in qkv(2, 2)))
    assert out.grad_fn.name() == "ScaledDotProductFlashAttentionForCpuBackward0"


@pytest.mark.parametrize("case", ["causal", "grouped", "bool mask", "float mask"])
def test_batched_backward_after_an_eager_forward(case):
    args, options = CASES[case]()
    leaves = [x.requires_grad_() for x in args[:3]]
    out = sdpa(*args, **options)
    cotangents = rnd(3, *out.shape)
    backward = partial(torch.autograd.grad, out, leaves, retain_graph=True)
    expected = list(map(torch.stack, zip(*map(backward, cotangents), strict=True)))
    assert_close(vmap(backward)(cotangents), expected)
    assert_close(backward(cotangents, is_grads_batched=True), expected)


def test_the_backward_of_an_eager_forward_is_differentiable_under_a_transform():
    q, k, v = qkv(1, 2)
    out = sdpa(q.requires_grad_(), k, v)
    backward = lambda cotangent: torch.autograd.grad(out, q, cotangent, create_graph=True)[0]
    expected = jacrev(plain)(q, k, v).reshape(q.numel(), -1).T
    assert_close(jacrev(backward)(rnd(out.shape)).reshape(expected.shape), expected)


def test_stock_fused_op_called_directly():
    op = aten._scaled_dot_product_flash_attention_for_cpu
    mask = rnd(3, 5)
    assert_vmap_matches_loop(lambda *xs: op(*xs, attn_mask=mask), *qkv(2, 2))


def test_mask_and_is_causal_combine_where_stock_lets_them():
    mask = with_an_empty_row()
    args = qkv(3, 1, 2)
    assert_close(
        vmap(partial(sdpa, attn_mask=mask, is_causal=True))(*args), plain(*args, mask, True)
    )


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_causal_with_a_scale_that_is_not_positive(scale):
    args = qkv(3, 1, 2)
    ours, expected = (gradients(partial(f, is_causal=True, scale=scale)) for f in (sdpa, plain))
    assert_close(vmap(ours)(*args), expected(*args))


@pytest.mark.parametrize("lead", [(2,), (1, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_row_of_huge_negative_numbers_has_the_gradient_of_stocks_math(lead, dtype):
    mask = torch.zeros(3, 5, dtype=dtype)
    mask[1] = torch.finfo(dtype).min
    run, args = gradients(partial(sdpa, attn_mask=mask)), qkv(3, *lead, dtype=dtype)
    with batchrules.disabled(), sdpa_kernel(SDPBackend.MATH):
        expected = run(*args)
    assert_close(vmap(run)(*args), expected)


def test_linearize():
    args, tangents = qkv(1, 2), qkv(1, 2)
    causal = partial(sdpa, is_causal=True)
    expected = jvp(partial(plain, is_causal=True), tuple(args), tuple(tangents))[1]
    assert_close(torch.func.linearize(causal, *args)[1](*tangents), expected)


@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x.mT.contiguous().mT,
        lambda x: x[..., :1, :].expand(x.shape),
        lambda x: x[..., :1].expand(x.shape),
        lambda x: x.as_strided(x.shape, (20, 10, 1, x.shape[-1], 1)),
        lambda x: x.permute(1, 2, 3, 4, 0).contiguous().permute(4, 0, 1, 2, 3),
    ],
)
def test_any_strides(layout):
    args = [layout(x) for x in (*qkv(3, 2, 2), with_an_empty_row(3, 2, 2))]
    assert_close(vmap(gradients(sdpa))(*args), gradients(plain)(*args))


def test_result_may_be_viewed_and_written_where_stocks_may():
    def f(attention, x):
        heads = x.transpose(0, 1)
        return attention(heads, heads, heads).mul_(2).view(-1)

    xs = rnd(3, 5, 2, 4)
    assert_close(*(vmap(gradients(partial(f, each), 1))(xs) for each in (sdpa, plain)))


@pytest.mark.parametrize("query_dim", [None, 0, 1])
def test_heads_that_were_split_by_a_view_may_be_joined_by_one(query_dim):
    def f(query, key):
        query, key = (x.view(3, 5, 2, 4).transpose(1, 2) for x in (query, key))
        return sdpa(query, key, key).transpose(1, 2).view(3, 5, 8)

    queries, keys = rnd(3, 3, 5, 8), rnd(3, 3, 5, 8)
    shared = query_dim is None
    rows = [queries[0]] * 3 if shared else queries.unbind(query_dim)
    with batchrules.disabled():
        expected = torch.stack(list(map(f, rows, keys)))
    assert_close(vmap(f, (query_dim, 0))(queries[0] if shared else queries, keys), expected)


@pytest.mark.parametrize("lead", [(0, 2, 2), (3, 0, 2), (1, 1, 1)])
def test_empty_and_single_batches(lead):
    args = qkv(*lead)
    assert_close(vmap(gradients(sdpa))(*args), gradients(plain)(*args))
    assert_close(*(jvp(vmap(f), (*args,), (*args,)) for f in (sdpa, plain)))


def test_dropout_follows_vmaps_randomness():
    args = [x.expand(8, *x.shape) for x in qkv(2, 2)]
    dropped = gradients(partial(sdpa, dropout_p=0.5))
    same, different = (vmap(dropped, randomness=mode)(*args)[2] for mode in ("same", "different"))
    assert_close(same, same[:1].expand_as(same))
    assert len(different.unique(dim=0)) == 8
    assert not torch.allclose(same, vmap(gradients(sdpa))(*args)[2])
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(dropped)(*args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_autocast_gives_the_loops_dtype_and_values(dtype):
    args = *qkv(3, 1, 2, dtype=dtype), torch.randn(3, 3, 5, dtype=dtype)
    with torch.autocast("cpu"):
        expected = torch.stack([sdpa(*row) for row in zip(*args, strict=True)])
        assert_close(vmap(sdpa)(*args), expected)
        tangent = jvp(vmap(sdpa), args, args)[1]
    assert tangent.dtype == expected.dtype
    assert_close(tangent.to(dtype), jvp(vmap(plain), args, args)[1], atol=0.05, rtol=0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_float32_mask_with_any_dtype(dtype):
    args = [torch.randn(3, 1, 2, 40, 8, dtype=dtype) for _ in range(3)]
    mask = torch.randn(3, 1, 1, 40, 40)
    expected = plain(*(x.double() for x in args), mask).to(dtype)
    loose = {"atol": 0.02, "rtol": 0.02} if dtype == torch.bfloat16 else {}
    assert_close(vmap(sdpa)(*args, mask), expected, **loose)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda q, k, v: sdpa(q.float(), k, v),
        lambda q, k, v: sdpa(q[..., :2], k, v),
        lambda q, k, v: sdpa(q, k[:, :2], v[:, :2]),
        lambda q, k, v: sdpa(q, k[:, :2], v[:, :2], enable_gqa=True),
        lambda q, k, v: sdpa(q, k, v, q[0, 0]),
        lambda q, k, v: sdpa(q, k, v, torch.ones(3, 5, dtype=torch.long)),
        lambda q, k, v: sdpa(q, k, v[:, :, :4]),
    ],
)
def test_bad_arguments_raise(spoil):
    with pytest.raises(RuntimeError, match=r"dtype|size|heads"):
        vmap(spoil)(*qkv(2, 1, 3))


def test_a_trace_keeps_the_batch_size_symbolic():
    f = vmap(gradients(sdpa))
    traced = make_fx(lambda q, k, v: f(q, k, v), tracing_mode="symbolic")(*qkv(7, 2, 2))
    args = qkv(9, 2, 2)
    assert_close(traced(*args), gradients(plain)(*args))


def test_compiles():
    args = qkv(3, 1, 2)
    compiled = torch.compile(vmap(gradients(sdpa)), backend="aot_eager", fullgraph=True)
    assert_close(compiled(*args), gradients(plain)(*args))


@pytest.mark.parametrize("backward", [False, True])
def test_our_ops_pass_opcheck_and_fill_their_outs(backward):
    op = torch.ops.batchrules.attention
    args = *qkv(2, 4, groups=2), rnd(1, 1, 3, 5), True, 0.4
    if backward:
        op, args = torch.ops.batchrules.attention_backward, (*args, *op(*args), rnd(2, 4, 3, 4))
    outs = {a.name: rnd(0) for a in op.out._schema.arguments if a.is_out}
    op.out(*args, **outs)
    assert_close(list(outs.values()), op(*args))
    args[0].requires_grad_()
    torch.library.opcheck(op.default, args)


def test_our_ops_refuse_shapes_that_the_kernel_would_overrun():
    q, k, v = qkv(2, 2)
    with pytest.raises(RuntimeError, match="key and value"):
        torch.ops.batchrules.attention(q, k[:1], v[:1], None, False, None)
    with pytest.raises(RuntimeError, match="mask must"):
        torch.ops.batchrules.attention(q, k, v, rnd(1, 1, 3, 2), False, None)
    with pytest.raises(RuntimeError, match="do not fit"):
        torch.ops.batchrules.attention_backward(q, k, v, None, False, None, q, q[0], q)
