import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import vmap
from view_checks import assert_a_trace_serves_other_batch_sizes, loop, rand

from batchrules.testing import assert_vmap_matches_loop

pytestmark = pytest.mark.vector_kernel
aten = torch.ops.aten


# name: a function of a gradient, and that gradient's shape
BACKWARDS = {
    "unfold": (lambda g: aten.unfold_backward(g, [2, 8], 1, 3, 2), (2, 3, 3)),
    "unfold negative": (lambda g: aten.unfold_backward(g, [7, 2], -2, 2, 3), (2, 2, 2)),
    "unfold a scalar": (lambda g: aten.unfold_backward(g, [], 0, 1, 1), (1,)),
}


@pytest.mark.parametrize("name", BACKWARDS)
def test_unfold_backward_matches_the_loop_in_any_layout(name):
    fn, shape = BACKWARDS[name]
    assert_vmap_matches_loop(fn, rand(*shape))


@pytest.mark.parametrize(("fn", "shape"), BACKWARDS.values())
def test_a_symbolic_trace_serves_other_batch_sizes(fn, shape):
    assert_a_trace_serves_other_batch_sizes(fn, shape)


def test_a_dim_out_of_range_never_means_the_batch():
    with pytest.raises(IndexError):
        vmap(lambda g: aten.unfold_backward(g, [3], -2, 3, 1))(rand(3, 3))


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
