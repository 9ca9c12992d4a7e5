import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layer_checks import assert_matches_stock, itself, randn
from loop_checks import looped
from torch.func import grad, vmap

from batchrules.testing import assert_vmap_matches_loop

T = torch.tensor


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64)


CASES = {
    "take": lambda: (torch.take, rand(2, 3), T([[0, -1], [5, -6]])),
    "take from a scalar": lambda: (torch.take, rand(), T(-1)),
    "take nothing": lambda: (torch.take, rand(0), T([], dtype=torch.long)),
    "put": lambda: (torch.put, rand(2, 3), T([4, -1, 0]), rand(1, 3)),
    "put and add": lambda: (lambda *a: torch.put(*a, True), rand(3), T([1, -2, 0]), rand(3)),
    "put_": lambda: (torch.Tensor.put_, rand(2, 3), T([4, -1, 0]), rand(3)),
    "index_copy_": lambda: (lambda x, *a: x.index_copy_(-1, *a), rand(2, 4), T([3, 0]), rand(2, 2)),
    "index_copy_ a scalar": lambda: (lambda x, *a: x.index_copy_(0, *a), rand(), T(0), rand()),
    "index_add": lambda: (
        lambda x, *a: x.index_add(1, *a, alpha=2),
        rand(2, 3),
        T([2, 0]),
        rand(2, 2),
    ),
    "index_add_ rows": lambda: (
        lambda x, *a: x.index_add_(0, *a),
        rand(3, 40),
        T([2, 0]),
        rand(2, 40),
    ),
    "index_reduce rows": lambda: (
        lambda x, *a: x.index_reduce(0, *a, "amin"),
        rand(3, 40),
        T([2, 0, 2]),
        rand(3, 40),
    ),
    "index_reduce": lambda: (
        lambda x, *a: x.index_reduce(0, *a, "mean", include_self=False),
        rand(3, 2),
        T([2, 0, 2], dtype=torch.int32),
        rand(3, 2),
    ),
    "index_reduce_": lambda: (
        lambda x, *a: x.index_reduce_(1, *a, "amax"),
        rand(2, 3),
        T([1, 1, 0]),
        rand(2, 3),
    ),
    "scatter_": lambda: (lambda x, *a: x.scatter_(-1, *a), rand(2, 3), T([[2], [0]]), rand(2, 1)),
    "scatter_ a number": lambda: (lambda x, i: x.scatter_(0, i, 2.0), rand(3), T([2, 0])),
    "masked_scatter_": lambda: (torch.Tensor.masked_scatter_, rand(2, 3), rand(3) > 0, rand(6)),
    "cummax": lambda: (lambda x: x.cummax(0), rand(4, 2)),
    "isin": lambda: (torch.isin, T([[1, 2], [3, 9]]), T([2, 3, 7])),
    "isin a scalar": lambda: (lambda x: torch.isin(x, 2, invert=True), T([1, 2, 3])),
    "a scalar isin": lambda: (lambda x: torch.isin(2, x), T([1, 2, 3])),
    "isin many": lambda: (torch.isin, torch.arange(9.0), torch.arange(20) * 3),
    "searchsorted": lambda: (lambda x: torch.searchsorted(x.sort()[0], 0.1, right=True), rand(9)),
    "nonzero_static": lambda: (lambda x: x.relu().nonzero_static(size=4), rand(2, 3)),
    "repeat_interleave": lambda: (
        lambda x, n: x.repeat_interleave(n, output_size=5),
        rand(4),
        T([2, 0, 3, 0]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_indexing_op_matches_the_loop(name):
    assert_vmap_matches_loop(*CASES[name]())


@pytest.mark.parametrize("bad", [3, -4])
@pytest.mark.parametrize(
    "fn", [torch.take, lambda x, i: x.put(i, x[:2]), lambda x, i: x.put_(i, x[:2] + 1)]
)
def test_a_flat_index_never_reaches_another_example(fn, bad):
    xs = torch.zeros(3, 3)
    with pytest.raises(IndexError, match=rf"index\[1\] of example 1 is {bad}"):
        vmap(fn)(xs, T([[0, 1], [0, bad], [0, 1]]))
    assert not xs.any()


@pytest.mark.parametrize("bad", [3, -1])
@pytest.mark.parametrize("width", [2, 40])
@pytest.mark.parametrize("op", [torch.index_add, torch.Tensor.index_copy_])
def test_the_index_of_a_slice_never_reaches_another_example(op, width, bad):
    fn = lambda x, index: op(x, 0, index, x[:1] + 1)
    with pytest.raises((IndexError, RuntimeError), match=f"{bad}"):
        vmap(fn)(rand(3, 3, width), T([[0], [bad], [0]]))


@given(st.integers(0, 40), st.booleans())
def test_isin_never_finds_nan_and_is_not_misled_by_it(count, invert):
    values = T([math.nan, math.nan, math.inf, -math.inf, 0.0, 1.0, 2.0])
    elements, tests = values.repeat(4, 1), values[torch.randint(7, (4, count))]
    actual = vmap(lambda e, t: torch.isin(e, t, invert=invert))(elements, tests)
    assert actual.equal((elements[..., None] == tests[:, None]).any(2) ^ invert)


def test_assume_unique_is_a_promise_about_one_example():
    elements, tests = torch.arange(100).repeat(2, 1), torch.arange(50, 200)
    actual = vmap(lambda e: torch.isin(e, tests, assume_unique=True))(elements)
    assert actual.equal(elements >= 50)


def test_index_fill_gives_each_example_the_gradient_of_its_value(no_fallback):
    loss = lambda value, index: torch.ones(4).index_fill(0, index, value).mul(T([1, 2, 4, 8])).sum()
    assert vmap(grad(loss))(torch.zeros(2), T([[0, 1], [3, 1]])).tolist() == [3, 10]


@pytest.mark.parametrize("fill", [torch.index_fill, torch.Tensor.index_fill_])
@pytest.mark.parametrize("value", [2.5, rand()], ids=["number", "tensor"])
@pytest.mark.parametrize(
    ("shape", "dim", "index"),
    [((2, 4, 3), 1, T([3, -4, 1, 3])), ((2, 4), -1, T(2)), ((), 0, T([0])), ((3,), 0, T([]))],
)
def test_index_fill_matches_the_loop(fill, value, shape, dim, index):
    assert_vmap_matches_loop(fill, rand(*shape), dim, index.long(), value)


def test_index_fill_out_of_range_reaches_no_other_example():
    xs = torch.zeros(2, 3)
    with pytest.raises(IndexError, match=r"index\[0\] of example 0 is 3"):
        vmap(lambda x, index: x.index_fill_(0, index, 1.0))(xs, T([[3], [0]]))
    assert not xs.any()


def test_a_repeated_index_counts_once_in_the_gradient_of_the_fill_value():
    fn = grad(lambda value, index: torch.zeros(3).index_fill(0, index, value).sum())
    assert vmap(fn)(torch.ones(2), T([[1, 1], [0, 2]])).tolist() == [1, 2]


@pytest.mark.parametrize("in_dims", [(0, None, None), (0, 0, None), (0, None, 0), (None, 0, 0)])
def test_index_fill_with_a_tensor_keeps_the_layout_of_its_input(in_dims):
    def f(x, index, value):
        return x.permute(2, 0, 1).index_fill(1, index, value).permute(1, 2, 0).view(-1)

    batches = rand(2, 3, 4, 5), T([[0, 0], [-1, 1]]), rand(2)
    args = [x if dim == 0 else x[0] for x, dim in zip(batches, in_dims, strict=True)]
    torch.testing.assert_close(vmap(f, in_dims)(*args), looped(f, in_dims)(*args))


def test_index_fill_in_place_counts_a_repeated_index_once_in_the_values_gradient():
    f = lambda x, index, value: x.clone().index_fill_(1, index, value)
    args = rand(2, 3, 4), T([[0, 0], [-1, 1]]), rand(2)
    torch.testing.assert_close(vmap(f)(*args), looped(f)(*args))
    assert grad(lambda value: vmap(f)(*args[:2], value).sum())(args[2]).tolist() == [3, 6]


@pytest.mark.parametrize("accumulate", [False, True])
def test_a_few_elements_of_a_strided_tensor_are_read_and_written_in_its_own_order(accumulate):
    put = lambda x, index, source: x.clone().permute(2, 0, 1).put_(index, source, accumulate)
    x, index = rand(3, 4, 5), T([[-60, 59], [7, -18]])
    assert_vmap_matches_loop(put, x, index, rand(4))
    assert_vmap_matches_loop(lambda x, index: x.permute(2, 0, 1).take(index), x, index)


SHARED_INDEX = torch.tensor([2, 0, 2])


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("value", [1.5, torch.tensor(1.5)])
def test_index_fill_with_a_shared_index_matches_the_loop(dim, value):
    assert_vmap_matches_loop(lambda x: x.index_fill(dim, SHARED_INDEX, value), randn(3, 4))
    assert_vmap_matches_loop(lambda x: x.clone().index_fill_(dim, SHARED_INDEX, value), randn(3, 4))


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("source_dim", [0, None])
def test_put_at_shared_places_counts_them_in_a_strided_tensors_own_order(accumulate, source_dim):
    places = torch.tensor([[-60, 59], [7, -18]])
    f = lambda x, source: x.clone().permute(2, 0, 1).put_(places, source, accumulate)
    source = randn(4) if source_dim is None else randn(2, 4)
    assert_matches_stock(itself, f, (0, source_dim), randn(2, 3, 4, 5), source)


def test_put_at_a_shared_place_out_of_range_writes_nothing():
    x = torch.zeros(2, 3, 4)
    with pytest.raises(IndexError, match="put_: index"):
        torch.vmap(lambda x: x.t().put_(torch.tensor([0, 12]), torch.ones(2)))(x)
    assert not x.any()
