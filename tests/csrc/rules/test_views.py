import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import functionalize, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from view_checks import loop, rand

from batchrules.testing import assert_vmap_matches_loop

pytestmark = pytest.mark.vector_kernel
aten = torch.ops.aten
END = 2**63 - 1


# name: a function of a gradient, and that gradient's shape
BACKWARDS = {
    "select": (lambda g: aten.select_backward(g, [2, 3, 4], 1, 2), (2, 4)),
    "select negative": (lambda g: aten.select_backward(g, [2, 3, 4], -1, -2), (2, 3)),
    "select from a vector": (lambda g: aten.select_backward(g, [3], 0, 1), ()),
    "select broadcast": (lambda g: aten.select_backward(g, [3, 3, 3], -3, 0), (3,)),
    "slice": (lambda g: aten.slice_backward(g, [2, 7], 1, 1, 6, 2), (2, 3)),
    "slice negative": (lambda g: aten.slice_backward(g, [5, 2], -2, -2, END, 1), (2, 2)),
    "slice of nothing": (lambda g: aten.slice_backward(g, [4], 0, 3, 1, 1), (0,)),
    "slice broadcast": (lambda g: aten.slice_backward(g, [3, 4], -1, 0, 3, 1), ()),
    "diagonal": (lambda g: aten.diagonal_backward(g, [3, 2, 4], 1, 0, 2), (2, 3)),
    "diagonal negative": (lambda g: aten.diagonal_backward(g, [2, 4, 3], -1, -2, -1), (2, 3)),
    "diagonal broadcast": (lambda g: aten.diagonal_backward(g, [3, 3, 3], 0, 1, -1), ()),
    "unfold": (lambda g: aten.unfold_backward(g, [2, 8], 1, 3, 2), (2, 3, 3)),
    "unfold negative": (lambda g: aten.unfold_backward(g, [7, 2], -2, 2, 3), (2, 2, 2)),
    "unfold a scalar": (lambda g: aten.unfold_backward(g, [], 0, 1, 1), (1,)),
}


@pytest.mark.parametrize("name", BACKWARDS)
def test_a_view_backward_matches_the_loop_in_any_layout(name):
    fn, shape = BACKWARDS[name]
    assert_vmap_matches_loop(fn, rand(*shape))


def test_a_broadcast_gradient_stays_in_its_example():
    result = vmap(lambda g: aten.slice_backward(g, [4], 0, 0, 3, 1))(torch.tensor([1.0, 2.0, 3.0]))
    assert result.tolist() == [[1, 1, 1, 0], [2, 2, 2, 0], [3, 3, 3, 0]]


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        *BACKWARDS.values(),
        (lambda x: x.select_scatter(x[0].sin(), 0, -1), (3, 2)),
        (lambda x: x.slice_scatter(x[:2].sin(), 0, -2), (3, 2)),
        (lambda x: x.masked_scatter(x > 0, x.sin()), (3, 2)),
        (lambda x: aten.masked_scatter_backward(x, x > 0, [7]), (3, 2)),
    ],
)
def test_a_symbolic_trace_serves_other_batch_sizes(fn, shape):
    traced = make_fx(lambda x: vmap(fn)(x), tracing_mode="symbolic")(rand(11, *shape))
    other = rand(13, *shape)
    torch.testing.assert_close(traced(other), loop(fn, other))


@pytest.mark.parametrize(
    "fn",
    [
        lambda g: aten.select_backward(g, [3, 3], -3, 0),
        lambda g: aten.select_backward(g, [], 0, 0),
        lambda g: aten.slice_backward(g, [3], -2, 0, 3, 1),
        lambda g: aten.diagonal_backward(g, [3, 3], 0, -3, 1),
        lambda g: aten.unfold_backward(g, [3], -2, 3, 1),
        lambda x: x.select_scatter(x[0], -2, 0),
        lambda x: x.slice_scatter(x, -2),
    ],
)
def test_a_dim_out_of_range_never_means_the_batch(fn):
    with pytest.raises(IndexError):
        vmap(fn)(rand(3, 3))


@given(st.data())
def test_unfold_backward_sums_overlapping_windows(data):
    shape = data.draw(st.lists(st.integers(1, 20), min_size=1, max_size=3))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    size, step = data.draw(st.integers(0, shape[dim])), data.draw(st.integers(1, 5))
    dtype = data.draw(st.sampled_from([torch.float32, torch.float64, torch.complex64]))
    windows = torch.empty(shape).unfold(dim, size, step).shape
    grads = torch.randn(*windows, 2, dtype=dtype)
    fn = lambda g: aten.unfold_backward(g, shape, dim, size, step)
    torch.testing.assert_close(vmap(fn, -1)(grads), loop(fn, grads, dim=-1))


@pytest.mark.parametrize("size", [2, 3, 4, 5, 8, 9])
@pytest.mark.parametrize("step", [1, 2, 4])
@pytest.mark.parametrize("dim", [0, 1])
def test_unfold_backward_has_stocks_bits(size, step, dim):
    grads = torch.randn(2, *torch.empty(37, 41).unfold(dim, size, step).shape)
    fn = lambda g: aten.unfold_backward(g, [37, 41], dim, size, step)
    assert vmap(fn)(grads).equal(loop(fn, grads))


def test_unfold_backward_refuses_a_gradient_with_too_many_windows():
    with pytest.raises(RuntimeError, match="size"):
        vmap(lambda g: aten.unfold_backward(g, [5], 0, 2, 2))(rand(3, 4, 2))


@pytest.mark.parametrize(
    ("start", "end", "step"),
    [(-2, None, 1), (None, -1, 2), (1, END, 1), (-99, 99, 3), (4, 2, 1), (None, None, 1)],
)
def test_slice_scatter_takes_any_bounds(start, end, step):
    x = rand(2, 5)
    fn = lambda x, src: x.slice_scatter(src, -1, start, end, step)
    assert_vmap_matches_loop(fn, x, x[:, start:end:step].cos())


@pytest.mark.parametrize(("shape", "dim", "index"), [((3,), 0, -1), ((2, 3, 4), -2, 1)])
def test_select_scatter_matches_the_loop(shape, dim, index):
    x = rand(*shape)
    fn = lambda x, src: x.select_scatter(src, dim, index)
    assert_vmap_matches_loop(fn, x, x.select(dim, index).cos())


@pytest.mark.parametrize("remove", ["mutations", "mutations_and_views"])
def test_writes_through_views_work_under_functionalize(remove, no_fallback):
    def fn(x):
        y = x.clone()
        y[-2:] = x[:2].sin()
        y[0, 1::2] *= 2
        y.diagonal().add_(1)
        y.t()[1].neg_()
        y.split(3, 1)[1].mul_(3)
        return y

    xs = rand(3, 4, 5)
    torch.testing.assert_close(vmap(functionalize(fn, remove=remove))(xs), loop(fn, xs))


def test_roll_leaves_each_scalar_where_it_is():
    assert vmap(lambda x: x.roll(1))(torch.tensor([1, 2, 3])).tolist() == [1, 2, 3]
    assert_vmap_matches_loop(lambda x: x.roll(1), rand())
    assert_vmap_matches_loop(lambda x: x.roll(1), rand(2, 3))


@pytest.mark.parametrize(
    ("shape", "memory_format"),
    [((2, 3, 4, 5), torch.channels_last), ((2, 3, 2, 4, 2), torch.channels_last_3d)],
)
@pytest.mark.parametrize("copy", [torch.Tensor.clone, torch.Tensor.float])
def test_channels_last_is_the_layout_of_each_example(shape, memory_format, copy):
    xs = rand(3, *shape)
    result = vmap(lambda x: copy(x, memory_format=memory_format))(xs)
    assert result.equal(copy(xs))
    assert result[1].is_contiguous(memory_format=memory_format)
    with pytest.raises(RuntimeError, match="required rank"):
        vmap(lambda x: copy(x, memory_format=memory_format))(xs[0])


@pytest.mark.parametrize("in_dim", [0, 2])
@pytest.mark.parametrize("name", ["empty", "full", "ones", "zeros", "rand", "randn"])
def test_a_tensor_like_another_can_be_channels_last(name, in_dim):
    like, fill = getattr(torch, f"{name}_like"), [2] * (name == "full")
    fn = lambda x: like(x, *fill, memory_format=torch.channels_last)
    result = vmap(fn, in_dim, randomness="different")(rand(3, 2, 3, 4, 5))
    assert result.shape[1:] == ((2, 3, 4, 5) if in_dim == 0 else (3, 2, 4, 5))
    assert result[1].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("in_dim", [0, 1, 2])
def test_as_strided_scatter_takes_the_strides_that_an_example_reports(in_dim):
    def fn(x):
        diagonal = (x.stride(0) + x.stride(1),)
        return x.as_strided_scatter(
            x[0, :2].sin(), (2,), diagonal, x.storage_offset() + x.stride(1)
        )

    xs = rand(5, 3, 4)
    actual = vmap(fn, in_dim)(xs.movedim(0, in_dim).contiguous())
    assert actual.equal(torch.stack([fn(x.clone()) for x in xs]))


def test_as_strided_scatter_takes_the_strides_of_a_sliced_batch():
    fn = lambda x: x.as_strided_scatter(x[:2].sin(), (2,), (2 * x.stride(0),))
    xs = rand(4, 5)[:, :3]
    assert vmap(fn, 1)(xs).equal(torch.stack([fn(x.clone()) for x in xs.T]))


def test_as_strided_scatter_works_in_chunks():
    fn = lambda x: x.as_strided_scatter(x[:2].sin(), (2,), (2,), 1)
    xs = rand(5, 4)
    assert vmap(fn, chunk_size=2)(xs).equal(torch.stack([fn(x.clone()) for x in xs]))


def test_as_strided_scatter_never_writes_to_the_next_example():
    with pytest.raises(RuntimeError, match="writes outside its example"):
        vmap(lambda x: x.as_strided_scatter(x[:2], (2,), (1,), 3))(rand(3, 4))


def test_as_strided_refuses_strides_that_reach_another_example():
    windows = lambda x: x.as_strided((3, 2), (1, 1))
    xs = rand(4, 5)
    with pytest.raises(RuntimeError, match="would reach other examples"):
        vmap(windows, 1)(xs)
    assert vmap(lambda x: windows(x.contiguous()), 1)(xs).equal(xs.T.unfold(1, 2, 1))


BATCHES = {
    "middle": lambda: rand(3, 5, 3).movedim(1, 0),
    "last": lambda: rand(3, 3, 2).movedim(2, 0),
    "sliced": lambda: rand(3, 5, 8)[:, :4, 1:7:2].movedim(1, 0),
    "overlapping": lambda: rand(3, 7).unfold(1, 3, 2).movedim(1, 0),
}


@pytest.mark.parametrize("layout", BATCHES)
def test_an_antidiagonal_of_interleaved_examples_is_read_and_written(layout):
    def antidiagonal(x):
        return (3,), (x.stride(0) - x.stride(1),), x.storage_offset() + 2 * x.stride(1)

    xs = BATCHES[layout]()
    assert vmap(lambda x: x.as_strided(*antidiagonal(x)))(xs).equal(xs.flip(2).diagonal(0, 1, 2))
    if layout != "overlapping":
        cleared = vmap(lambda x: x.as_strided_scatter(x.new_zeros(3), *antidiagonal(x)))(xs)
        assert cleared.equal(xs * (1 - torch.eye(3).flip(1)))
