import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from loop_checks import looped
from torch.func import functionalize, grad, jacrev, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from view_checks import assert_a_trace_serves_other_batch_sizes, coin, loop, rand

from batchrules.testing import assert_vmap_matches_loop

pytestmark = pytest.mark.vector_kernel
aten = torch.ops.aten


@pytest.mark.parametrize(
    ("shape", "mask", "source"),
    [
        ((3, 4), (3, 4), (12,)),
        ((3, 4), (4,), (2, 7)),
        ((4,), (3, 1), (12,)),
        ((), (), ()),
        ((0, 2), (2,), (0,)),
    ],
)
def test_masked_scatter_matches_the_loop(shape, mask, source):
    assert_vmap_matches_loop(torch.masked_scatter, rand(*shape), coin(*mask), rand(*source))


@given(
    st.integers(0, 70),
    st.floats(0, 1),
    st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]),
)
def test_masked_scatter_and_its_backward_move_any_dtype_exactly(size, density, dtype):
    masks = torch.rand(3, size) < density
    available = int(masks.sum(1).max())
    xs, sources = (torch.randint(99, (3, n)).to(dtype) for n in (size, available))
    assert vmap(torch.masked_scatter)(xs, masks, sources).equal(
        loop(torch.masked_scatter, xs, masks, sources)
    )
    backward = lambda g, mask: aten.masked_scatter_backward(g, mask, [available])
    assert vmap(backward)(xs, masks).equal(loop(backward, xs, masks))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_masked_scatter_never_reads_another_examples_source(requires_grad):
    masks = torch.tensor([[True, False, False], [True, True, True], [False, False, False]])
    args = rand(3, 3), masks, rand(3, 2).requires_grad_(requires_grad)
    with pytest.raises(RuntimeError, match="example 1 selects 3 elements, but source has only 2"):
        vmap(torch.masked_scatter)(*args)
    with pytest.raises(RuntimeError, match="more elements than source has"):
        functionalize(vmap(torch.masked_scatter))(*args)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.masked_scatter(x > 0, x.sin()),
        lambda x: aten.masked_scatter_backward(x, x > 0, [3, 2]),
        lambda x: aten.unfold_backward(x, [4], 0, 2, 1),
    ],
)
def test_our_own_loops_hide_nothing_from_an_outer_transform(fn):
    xs, tangent = rand(4, 3, 2), rand(4, 3, 2)
    ours, reference = vmap(fn), lambda xs: loop(fn, xs)
    torch.testing.assert_close(jacrev(ours)(xs), jacrev(reference)(xs))
    torch.testing.assert_close(jvp(ours, (xs,), (tangent,)), jvp(reference, (xs,), (tangent,)))
    torch.testing.assert_close(make_fx(lambda xs: ours(xs))(tangent)(xs), reference(xs))
    # The outer transform tracks another tensor, so the arguments reach the rule bare.
    scale = grad(lambda w: (w * ours(xs)).sum())(torch.tensor(1.0, dtype=torch.float64))
    torch.testing.assert_close(scale, reference(xs).sum())
    assert torch.autograd.gradcheck(ours, xs.requires_grad_(), check_forward_ad=True)


def test_masked_scatter_sees_a_lazy_conjugate():
    xs, masks = torch.randn(2, 5, dtype=torch.complex64), coin(2, 5)
    fn = lambda x, mask: x.masked_scatter(mask, x.conj())
    assert vmap(fn)(xs, masks).equal(loop(fn, xs, masks))


@pytest.mark.parametrize(("shape", "mask"), [((4,), (3, 4)), ((3, 4), (4,)), ((), (3,))])
def test_masked_select_differentiates_through_broadcasting(shape, mask):
    mask = coin(*mask)
    assert_vmap_matches_loop(lambda x: x.masked_select(mask), rand(*shape))


@pytest.mark.parametrize("in_dims", [(0, 0, 0), (None, 0, None), (0, None, None), (None, None, 0)])
def test_autograd_differentiates_a_mapped_masked_scatter_twice(in_dims):
    batch = rand(3, 2, 4), coin(3, 2, 4), rand(3, 9)
    x, mask, source = (t if d == 0 else t[0] for t, d in zip(batch, in_dims, strict=True))

    def scattered(x, source):
        source = source + 0
        result = vmap(torch.masked_scatter, in_dims)(x, mask, source)
        source.zero_()  # backward needs no values
        return result.sin()

    leaves = x.requires_grad_(), source.requires_grad_()
    assert torch.autograd.gradcheck(scattered, leaves, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(scattered, leaves)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.masked_scatter(x > 0, x.sin()),
        lambda x: aten.masked_scatter_backward(x, x > 0, [7]),
    ],
)
def test_a_symbolic_trace_serves_other_batch_sizes(fn):
    assert_a_trace_serves_other_batch_sizes(fn, (3, 2))


@pytest.mark.parametrize("share", [0.01, 0.5])
@pytest.mark.parametrize("in_dims", [(0, 0, 0), (2, None, 0), (1, 1, None), (0, None, None)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.complex128])
def test_masked_scatter_in_place_writes_each_examples_own_source(share, in_dims, dtype):
    xs, masks = torch.zeros(3, 8, 5, 50, dtype=dtype), torch.rand(3, 1, 50) < share
    masks[:, 0, 7] = True
    sources = torch.randint(1, 99, (3, 50, 40)).to(dtype).mT
    args = [
        x[0] if dim is None else x.movedim(0, dim).contiguous()
        for x, dim in zip((xs, masks, sources), in_dims, strict=True)
    ]
    expected = looped(torch.masked_scatter, in_dims)(*args)
    vmap(torch.Tensor.masked_scatter_, in_dims)(*args)
    assert args[0].movedim(in_dims[0], 0).equal(expected)


def test_masked_scatter_in_place_writes_nothing_if_a_later_source_is_too_short():
    xs, masks = torch.zeros(2, 3), torch.tensor([[True, False, False], [True, True, True]])
    with pytest.raises(RuntimeError, match="example 1 selects 3"):
        vmap(torch.Tensor.masked_scatter_)(xs, masks, torch.ones(2, 2))
    assert not xs.any()


def test_autograd_notices_a_masked_scatter_in_place():
    xs, gain = torch.zeros(2, 3), torch.ones(3, requires_grad=True)
    loss = (xs * gain).sum()
    vmap(lambda x: x.masked_scatter_(x == 0, torch.ones(3)))(xs)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
