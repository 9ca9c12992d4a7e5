import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from loop_checks import looped
from torch.func import vmap

import batchrules
from batchrules.testing import assert_vmap_matches_loop

T = torch.tensor


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64)


def edges(steps):
    return steps.cumsum(0) / 2


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda x: x.histc(4), [(3, 5)]),
        (lambda x: x.histc(3), [()]),
        (lambda x: x.histc(3, 0.2, 0.7), [(0,)]),
        (lambda x, w: x.histogram(4, weight=w, density=True), [(3, 5), (3, 5)]),
        (lambda x: x.histogram(3, range=(0.2, 0.6)), [(9,)]),
        (lambda x: x.histogram(3), [(0,)]),
        (lambda x, b: x.histogram(edges(b)), [(9,), (4,)]),
        (lambda x, w: torch.histogramdd(x, [2, 3], weight=w, density=True), [(4, 5, 2), (4, 5)]),
        (lambda x: torch.histogramdd(x, 2, range=[0, 1, 0.2, 0.5]), [(9, 2)]),
        (lambda x, a, b: torch.histogramdd(x, [edges(a), edges(b)]), [(9, 2), (3,), (4,)]),
        (lambda x: (x * 4).long().bincount(minlength=5), [(9,)]),
        (lambda x, w: (x * 4).int().bincount(w.detach(), minlength=5), [(9,), (9,)]),
    ],
)
def test_a_histogram_matches_the_loop(fn, shapes):
    assert_vmap_matches_loop(fn, *(rand(*shape) for shape in shapes))


@given(st.integers(1, 100), st.sampled_from([torch.float32, torch.float64]))
def test_values_on_the_edges_of_bins_fall_where_stock_puts_them(bins, dtype):
    xs = (torch.randint(-20, 50, (4, 60)) / 10).to(dtype)
    for fn in (
        lambda x: x.histc(bins),
        lambda x: x.histc(bins, -0.3, 2.7),
        lambda x: torch.cat(x.histogram(bins)),
    ):
        assert vmap(fn)(xs).equal(torch.stack([fn(x) for x in xs]))


@pytest.mark.parametrize("bins", [3, 20])
def test_values_fall_where_stock_puts_them_if_rounding_makes_edges_equal(bins):
    xs = torch.stack([torch.full((4,), 1e10), 1e7 + torch.arange(4.0)])
    for fn in (lambda x: x.histogram(bins)[0], lambda x: torch.histogramdd(x[:, None], bins)[0]):
        assert vmap(fn)(xs).equal(torch.stack([fn(x) for x in xs]))


@pytest.mark.parametrize(
    "fn", [lambda x: x.histc(2, 0, 1), lambda x: x.histogram(T([0, 0.5, 1]))[0]]
)
def test_values_in_no_bin_are_left_out(fn):
    assert vmap(fn)(T([[math.nan, math.inf, -1, 0, 1]])).tolist() == [[1, 1]]


def test_a_range_that_is_not_finite_is_an_error():
    with pytest.raises(RuntimeError, match="not finite"):
        vmap(torch.histc)(T([[0.0, 1], [0, math.inf]]))


def test_bincount_needs_results_of_one_length():
    with pytest.raises(RuntimeError, match="disagree about the length of bincount"):
        vmap(torch.bincount)(T([[0, 1], [0, 2]]))
    with pytest.raises((RuntimeError, IndexError), match="negative"):
        vmap(torch.bincount)(T([[0, 1], [-1, 1]]))
    with pytest.raises(RuntimeError, match="negative"):
        vmap(vmap(torch.bincount))(T([[[-2, -1], [-1, -1]]]))


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)], ids=str)
def test_bincount_of_long_examples_is_left_to_stocks_loop(in_dims):
    batches = torch.randint(5, (3, 10_000)), rand(3, 10_000)
    args = [x if dim == 0 else x[0] for x, dim in zip(batches, in_dims, strict=True)]
    with batchrules.audit() as report:
        counts = vmap(torch.bincount, in_dims)(*args)
    assert counts.equal(looped(torch.bincount, in_dims)(*args))
    assert list(report.fallbacks) == ["aten::bincount"]


def test_bincounts_of_long_examples_may_differ_in_length():
    xs = torch.randint(5, (2, 3, 10_000))
    xs[0, 1, 0] = xs[1, 1:, 0] = 7
    length = lambda x: torch.ones_like(x.bincount()).sum()
    assert batchrules.vmap(batchrules.vmap(length))(xs).tolist() == [[5, 8, 5], [5, 8, 8]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.int32])
def test_bincount_sums_weights_in_the_loops_dtype(dtype):
    xs, weights = T([[0, 2, 2], [2, 1, 0]]), (9 * torch.rand(2, 3)).to(dtype)
    expected = torch.stack(list(map(torch.bincount, xs, weights)))
    torch.testing.assert_close(vmap(torch.bincount)(xs, weights), expected, rtol=0, atol=0)


@pytest.mark.parametrize("bins", [1, 4, 5])
def test_histc_of_one_large_value_matches_the_loop(bins):
    xs = T([[1e10] * 3, [-3e20] * 3, [1, 2, 4]])
    assert vmap(lambda x: x.histc(bins))(xs).equal(torch.stack([x.histc(bins) for x in xs]))
