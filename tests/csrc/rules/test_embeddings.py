from functools import partial

import pytest
import torch
import torch.nn.functional as F
from layer_checks import (
    OUTER,
    assert_large_batch_matches_stock,
    assert_matches_stock,
    backward,
    gradient,
    itself,
    loop,
    randn,
)
from torch import tensor
from torch.func import functionalize, grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import batchrules
from batchrules.testing import assert_vmap_matches_loop

INDICES = tensor([4, 1, 1, 0, 2, 4, 1])
OFFSETS = tensor([0, 2, 2, 5])
BATCH = tensor([[4, 1, 1, 0, 2, 4, 1], [3, 3, 3, 1, 0, 0, 4], [1, 1, 2, 2, 2, 2, 0]])
MODES = ["sum", "mean", "max"]


def embed(table, indices, **options):
    return F.embedding(indices, table, **options)


def bag(table, indices, offsets=OFFSETS, weights=None, **options):
    return F.embedding_bag(indices, table, offsets, per_sample_weights=weights, **options)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 1, "scale_grad_by_freq": True}])
@pytest.mark.parametrize("indices", [INDICES[:6].view(2, 3), INDICES.int(), tensor(3), INDICES[:0]])
def test_embedding_matches_the_loop(indices, options):
    assert_vmap_matches_loop(partial(embed, **options), randn(5, 2), indices)


@pytest.mark.parametrize("outer", OUTER)
@pytest.mark.parametrize("in_dims", [(0, 0), (None, 0), (0, None)])
@pytest.mark.parametrize("by_freq", [False, True])
def test_padding_and_frequencies_are_per_example_from_outside_the_vmap(by_freq, in_dims, outer):
    table = randn(5, 2) if in_dims[0] is None else randn(3, 5, 2)
    lookup = partial(embed, padding_idx=1, scale_grad_by_freq=by_freq)
    assert_matches_stock(outer, lookup, in_dims, table, INDICES if in_dims[1] is None else BATCH)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("offsets", "options"),
    [
        (OFFSETS, {}),
        (OFFSETS.int(), {"padding_idx": 1}),
        (tensor([0, 3, 7]), {"include_last_offset": True, "padding_idx": -1}),
    ],
)
def test_bag_matches_the_loop(mode, offsets, options):
    assert_vmap_matches_loop(partial(bag, mode=mode, **options), randn(5, 2), INDICES, offsets)


@pytest.mark.parametrize("mode", MODES)
def test_bags_of_equal_length_match_the_loop_in_float32(mode):
    fixed = partial(bag, offsets=None, mode=mode)
    assert_vmap_matches_loop(fixed, torch.randn(5, 3), BATCH.int())


@pytest.mark.parametrize(("dtype", "padding"), [(torch.float32, None), (torch.float64, 1)])
def test_weighted_bags_match_the_loop(dtype, padding):
    weighted = partial(bag, mode="sum", padding_idx=padding)
    assert_vmap_matches_loop(weighted, randn(5, 2).to(dtype), INDICES, OFFSETS, randn(7).to(dtype))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("outer", [gradient, backward])
def test_bags_of_batched_tables_match_the_loop_from_outside_the_vmap(outer, mode):
    assert_matches_stock(
        outer, partial(bag, mode=mode, padding_idx=1), (0, 0), randn(3, 5, 2), BATCH
    )


@pytest.mark.parametrize("mode", MODES)
def test_no_indices_give_zeros_and_no_bags_give_nothing(mode):
    table, mapped = randn(5, 2), vmap(partial(bag, mode=mode), (None, 0, None))
    assert_close(mapped(table, BATCH[:, :0], tensor([0, 0])), table.new_zeros(3, 2, 2))
    assert mapped(table, BATCH, OFFSETS[:0]).shape == (3, 0, 2)


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("table_dim", [None, 0])
def test_scale_grad_by_freq_divides_each_row_by_its_count_in_the_example(mode, table_dim):
    def by_embedding(table, indices):
        rows = embed(table, indices, scale_grad_by_freq=True, padding_idx=0)
        bags = []
        for part, labels in zip(rows.split([2, 0, 3, 2]), indices.split([2, 0, 3, 2]), strict=True):
            count = max(int((labels != 0).sum()), 1) if mode == "mean" else 1
            bags.append(part[labels != 0].sum(0) / count)
        return torch.stack(bags)

    scaled = partial(bag, mode=mode, scale_grad_by_freq=True, padding_idx=0)
    table, in_dims = randn(5, 2) if table_dim is None else randn(3, 5, 2), (table_dim, 0)
    with batchrules.disabled():
        inside = loop(backward(by_embedding), in_dims)(table, BATCH)
        outside = backward(loop(by_embedding, in_dims))(table, BATCH)
    assert_close(vmap(gradient(scaled), in_dims)(table, BATCH), inside)
    assert_close(gradient(vmap(scaled, in_dims))(table, BATCH), outside)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_indices_after_the_last_offset_are_ignored(dtype, mode):
    table, offsets = randn(5, 2).to(dtype), tensor([[0, 2, 7], [0, 1, 3], [0, 0, 0]])
    padded = BATCH.masked_fill(torch.arange(7) >= offsets[:, -1:], -100)
    ragged = partial(bag, mode=mode, include_last_offset=True)
    for transform in (itself, gradient):
        with batchrules.disabled():
            trimmed = transform(lambda w, i, o: ragged(w, i[: o[-1]], o))
            expected = loop(trimmed, (None, 0, 0))(table, padded, offsets)
        assert_close(vmap(transform(ragged), (None, 0, 0))(table, padded, offsets), expected)


@pytest.mark.parametrize("lookup", [embed, bag])
@pytest.mark.parametrize("index", [-1, 5])
@pytest.mark.parametrize("max_norm", [None, 0.1])
def test_a_bad_index_is_named_and_reaches_no_other_table(lookup, index, max_norm):
    indices, tables = BATCH.clone(), randn(3, 5, 2)
    indices[1, 2], before = index, tables.clone()
    with pytest.raises(IndexError, match=rf"input\[2\] of example 1 is {index}, .* \[0, 5\)"):
        vmap(partial(lookup, max_norm=max_norm))(tables, indices)
    assert tables.equal(before)


@pytest.mark.parametrize(("bad", "place"), [([1, 2, 3], 0), ([0, 4, 3], 2), ([0, 2, 8], 2)])
def test_bad_offsets_are_named(bad, place):
    offsets = tensor([[0, 2, 4], [0, 7, 7], bad])
    with pytest.raises(RuntimeError, match=rf"offsets\[{place}\] of example 2 is {bad[place]}"):
        vmap(bag, (None, 0, 0))(randn(5, 2), BATCH, offsets)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 0}, {"scale_grad_by_freq": True}])
def test_a_lookup_may_be_viewed_whichever_dim_is_the_batch(options):
    f = lambda index, table: F.embedding(index, table, **options).view(-1)
    index, table = torch.randint(5, (2, 3, 4)), randn(5, 6, 4)
    expected = torch.stack(list(map(f, index.unbind(2), table.unbind(2))))
    assert_close(vmap(f, 2)(index, table), expected)


@pytest.mark.parametrize("padding", [None, 1])
def test_a_large_batch_of_lookups_has_the_loops_gradients(padding):
    fn = grad(lambda table, indices: F.embedding(indices, table, padding).sin().sum())
    assert_large_batch_matches_stock(itself, fn, (None, 0), randn(5, 2), torch.randint(5, (3, 64)))


@pytest.mark.parametrize("outer", [itself, *OUTER])
def test_a_shared_table_counts_frequencies_within_each_example(outer):
    f = lambda table, index: F.embedding(index, table, scale_grad_by_freq=True)
    assert_matches_stock(outer, f, (None, 0), randn(3, 2), torch.stack([INDICES % 3, INDICES // 2]))


@pytest.mark.parametrize("outer", [itself, gradient, backward])
@pytest.mark.parametrize("lookup", [embed, *(partial(bag, mode=mode) for mode in MODES)])
@pytest.mark.parametrize("padding", [None, 1])
def test_tables_whose_batch_dim_is_innermost_match_the_loop(padding, lookup, outer):
    tables = randn(5, 2, 3).movedim(-1, 0)
    assert_matches_stock(outer, partial(lookup, padding_idx=padding), (0, 0), tables, BATCH)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 1, "scale_grad_by_freq": True}])
@pytest.mark.parametrize("table_dim", [None, 0])
def test_a_symbolic_trace_of_lookups_serves_other_sizes(table_dim, options):
    fn = vmap(gradient(partial(embed, **options)), (table_dim, 0))
    draw = lambda n, rows: (
        randn(*[n][: table_dim == 0], rows, 2),
        torch.randint(rows, (n, rows + 2)),
    )
    graph = make_fx(lambda *args: fn(*args), tracing_mode="symbolic")(*draw(3, 5))
    args = draw(4, 6)
    assert_close(graph(*args), fn(*args))


@pytest.mark.parametrize("lookup", [embed, bag])
@pytest.mark.parametrize("indices", [BATCH.int(), BATCH.T.contiguous().T])
def test_indices_are_read_under_a_functionalize_outside_the_vmap(indices, lookup):
    assert_matches_stock(functionalize, lookup, (0, 0), randn(3, 5, 2), indices)


def test_a_bad_index_does_not_reach_the_next_examples_gradient():
    fn = lambda grad, i: torch.ops.aten.embedding_dense_backward(grad, i, 5, -1, False)
    with pytest.raises(IndexError, match=r"indices\[1, 0\] of example 0 is 5"):
        vmap(fn)(randn(2, 2, 1, 3), tensor([[[0], [5]], [[1], [2]]]))


def test_an_index_past_the_last_offset_has_no_frequency():
    def loss(table, indices):
        options = {"mode": "sum", "include_last_offset": True, "scale_grad_by_freq": True}
        return bag(table, indices, tensor([0, 2]), **options).square().sum() / 2

    table, batch = torch.ones(2, 1), tensor([[0, 1, 1]])
    first = grad(lambda table: vmap(loss, (None, 0))(table, batch).sum())
    assert_close(first(table), 2 * table)
    assert_close(torch.func.jvp(first, (table,), (table,)), (2 * table, 2 * table))
