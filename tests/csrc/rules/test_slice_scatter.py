import pytest
import torch
from torch.func import functionalize, vmap
from view_checks import assert_a_trace_serves_other_batch_sizes, loop, rand

from batchrules.testing import assert_vmap_matches_loop

END = 2**63 - 1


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


@pytest.mark.parametrize(
    "fn",
    [lambda x: x.select_scatter(x[0].sin(), 0, -1), lambda x: x.slice_scatter(x[:2].sin(), 0, -2)],
)
def test_a_symbolic_trace_serves_other_batch_sizes(fn):
    assert_a_trace_serves_other_batch_sizes(fn, (3, 2))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.select_scatter(x[0], -2, 0),
        lambda x: x.slice_scatter(x, -2),
    ],
)
def test_a_dim_out_of_range_never_means_the_batch(fn):
    with pytest.raises(IndexError):
        vmap(fn)(rand(3, 3))


@pytest.mark.parametrize(
    "scatter",
    [lambda x, src: x.select_scatter(src, 1, 2), lambda x, src: x.slice_scatter(src[None], 0, 3)],
)
def test_an_inner_batch_does_not_part_the_dims_of_a_shared_tensor(scatter):
    flat = lambda x, src: scatter(x, src).view(-1)
    xs, sources = rand(4, 4, 4, 2), rand(2, 3, 4, 4)
    expected = loop(lambda x, srcs: loop(lambda src: flat(x, src), srcs), xs.movedim(3, 0), sources)
    assert vmap(vmap(flat, (None, 0)), (3, 0))(xs, sources).equal(expected)
