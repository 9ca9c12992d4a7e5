import itertools
import math

import pytest
import torch
from layer_checks import OUTER, assert_matches_stock, gradient, itself, randn, tangent
from torch.func import functionalize, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import batchrules
from batchrules.testing import _views, assert_vmap_matches_loop

T = torch.tensor
ALL = slice(None)
MASK = torch.eye(3, dtype=torch.bool)
# Every size is 3, so that misplaced dims raise no error.
PLACES = {
    "i": lambda i: (i,),
    ":, i": lambda i: (ALL, i),
    ":, :, i": lambda i: (ALL, ALL, i),
    ":, matrix, i": lambda i: (ALL, i[:, None], i),
    "i, :, i": lambda i: (i, ALL, i),
    ":, i, :, i": lambda i: (ALL, i, ALL, i),
    ":, mask": lambda i: (ALL, MASK),
    ":, mask, i": lambda i: (ALL, MASK, i),
    "mask, :, i": lambda i: (MASK, ALL, i),
    ":, row mask, i": lambda i: (ALL, MASK.any(0), i),
}


@pytest.fixture
def example():
    return torch.randn(3, 3, 3, 3, dtype=torch.float64), torch.tensor([2, 0, 1])


@pytest.mark.parametrize("name", PLACES)
def test_reading_matches_the_loop(name, example):
    assert_vmap_matches_loop(lambda x, index: x[PLACES[name](index)], *example)


@pytest.mark.parametrize("dropped", [0, 1, 4], ids=["full", "broadcast", "scalar"])
@pytest.mark.parametrize("name", PLACES)
def test_writing_matches_the_loop(name, dropped, example):
    def assign(x, index, values):
        x[PLACES[name](index)] = values
        return x

    x, index = example
    values = torch.randn(x[PLACES[name](index)].shape[dropped:], dtype=x.dtype)
    assert_vmap_matches_loop(assign, x, index, values)


def test_a_mask_of_the_wrong_shape_is_an_error():
    with pytest.raises(IndexError, match="shape of the mask"):
        vmap(lambda x: x[:, MASK])(torch.zeros(2, 3, 4, 4))


# Places in a tensor of shape (3, 3, 3, 3), from a batched mask of shape (3, 3).
MASKED = {
    "mask": lambda mask: (mask,),
    "row": lambda mask: (mask[0],),
    ":, mask": lambda mask: (ALL, mask),
    "..., mask": lambda mask: (..., mask),
    "1, mask": lambda mask: (1, mask),
    "everywhere": lambda mask: (mask[..., None, None] ^ MASK,),
}
MASKED_AMONG_OTHERS = {
    "mask, i": lambda mask: (mask, torch.tensor([2, 0, 1])),
    "mask, :, i": lambda mask: (mask, ALL, torch.tensor([2, 0, 1])),
    "row, row": lambda mask: (mask[0], mask[1]),
    ":, row, :, row": lambda mask: (ALL, mask[0], ALL, mask[1]),
}
EQUAL_COUNTS = torch.stack([MASK, MASK[[0, 2, 1]], MASK[[0, 2, 1]].T, MASK])
UNEQUAL_COUNTS = torch.stack([MASK, ~MASK, MASK & False, MASK | True])


def mixes(*batches):
    """Each way to batch some of the arguments, as `in_dims` and then the arguments."""
    for in_dims in itertools.product([0, None], repeat=len(batches)):
        if 0 in in_dims:
            pairs = zip(batches, in_dims, strict=True)
            yield in_dims, *(batch[0] if dim is None else batch for batch, dim in pairs)


def assert_matches_under_transforms(fn, *batches):
    for in_dims, *args in mixes(*batches):
        for inner in (itself, gradient, tangent):
            assert_matches_stock(itself, inner(fn), in_dims, *args)
        for outer in OUTER:
            assert_matches_stock(outer, fn, in_dims, *args)


def assigned(x, place, values):
    """A copy of `x`, as batched as the other arguments are, after `x[place] = values`."""
    others = [each for each in (*place, values) if isinstance(each, torch.Tensor)]
    x = x * math.prod(each.new_ones((), dtype=x.dtype) for each in others)
    x[place] = values
    return x


@pytest.mark.slow
@pytest.mark.parametrize("name", MASKED | MASKED_AMONG_OTHERS)
def test_masks_with_equal_counts_can_be_read_and_written_through(name, no_fallback):
    place = (MASKED | MASKED_AMONG_OTHERS)[name]
    xs = randn(4, 3, 3, 3, 3)
    assert_matches_under_transforms(lambda x, mask: x[place(mask)], xs, EQUAL_COUNTS)
    write = lambda values, x, mask: assigned(x, place(mask), values)
    assert_matches_under_transforms(write, randn(4, *xs[0][place(MASK)].shape), xs, EQUAL_COUNTS)


@pytest.mark.slow
@pytest.mark.parametrize("name", MASKED)
def test_one_value_can_be_written_through_any_masks(name, no_fallback):
    xs, place = randn(4, 3, 3, 3, 3), MASKED[name]
    write = lambda x, mask: assigned(x.sin(), place(mask), 2)
    assert_matches_under_transforms(write, xs, UNEQUAL_COUNTS)
    write = lambda value, x, mask: assigned(x, place(mask), value)
    assert_matches_under_transforms(write, randn(4), xs, UNEQUAL_COUNTS)


@pytest.mark.parametrize(
    "place",
    [
        lambda flag: (flag,),
        lambda flag: (ALL, flag, slice(1, None)),
        lambda flag: (..., flag),
        lambda flag: (flag, ALL, T([2, 0])),
        lambda flag: (T([2, 0]), flag, flag, 1),
    ],
)
@pytest.mark.parametrize("outer", [itself, *OUTER])
def test_a_mask_of_no_dims_adds_a_dim(place, outer):
    xs, flags = randn(4, 3, 3, 3), torch.ones(4, dtype=torch.bool)
    assert_matches_stock(outer, lambda x, flag: x[place(flag)], (0, 0), xs, flags)
    write = lambda values, x, flag: assigned(x, place(flag), values)
    values = randn(4, *xs[0][place(flags[0])].shape)
    assert_matches_stock(outer, write, (0, 0, 0), values, xs, flags)


@pytest.mark.parametrize("shape", [(), (3,)], ids=str)
@pytest.mark.parametrize("outer", [itself, *OUTER])
def test_masks_of_no_dims_need_not_agree_for_a_write(shape, outer):
    write = lambda values, x, flag: assigned(x, (flag,), values)
    flags = T([True, False, False, True])
    assert_matches_stock(outer, write, (0, 0, 0), randn(4, *shape), randn(4, *shape), flags)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("shape", [(), (1,), (2,), (1, 2)], ids=str)
@pytest.mark.parametrize("op", [torch.index_put, torch.index_put_])
def test_values_that_broadcast_over_the_count_need_no_agreement(op, shape, accumulate):
    fn = lambda x, mask, values: op(x, (mask,), values, accumulate)
    assert_vmap_matches_loop(fn, randn(3, 2), T([True, True, True]), randn(*shape))


@pytest.mark.parametrize("inner", [itself, gradient])
@pytest.mark.parametrize(
    "fn", [lambda x, mask: x[mask], lambda x, mask: assigned(x, (mask,), x[0])], ids=["get", "set"]
)
def test_unequal_counts_are_an_error_where_they_set_a_shape(fn, inner):
    with pytest.raises(RuntimeError, match=r"how many elements a mask selects.*batchrules\.vmap"):
        vmap(inner(fn))(randn(4, 3, 3), UNEQUAL_COUNTS)


def without_nans(x):
    x = x * 2
    x[x.isnan()] = 0
    return x


@pytest.mark.parametrize("inner", [itself, gradient, tangent, functionalize])
def test_an_overwritten_nan_reaches_neither_the_result_nor_its_derivative(inner):
    xs = T([[1, math.nan, 2], [math.nan, math.nan, 3], [4, 5, 6]])
    assert_matches_stock(itself, inner(without_nans), (0,), xs)
    assert_close(
        vmap(vmap(inner(without_nans)))(xs.expand(2, 3, 3))[1], vmap(inner(without_nans))(xs)
    )


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.long, torch.half, torch.cfloat])
@pytest.mark.parametrize("value", [True, 3, 2.75, T(2.75, dtype=torch.float64)], ids=repr)
def test_a_value_written_through_a_mask_is_converted_as_in_the_loop(value, dtype):
    fn = lambda x, mask: assigned(x, (mask,), value)
    assert_matches_stock(itself, fn, (0, 0), torch.zeros(4, 3, 3, dtype=dtype), UNEQUAL_COUNTS)


def test_a_write_through_a_mask_reaches_the_base_of_a_view():
    def clip_column(x):
        column = x[:, 1]
        column[column > 0] = 0
        return x

    xs = randn(4, 3, 2)
    expected = torch.stack([xs[..., 0], xs[..., 1].clamp(max=0)], -1)
    vmap(clip_column)(xs)
    assert xs.equal(expected)


def test_batched_masks_cannot_write_to_a_shared_tensor():
    shared = torch.zeros(3, 3)
    with pytest.raises(RuntimeError, match="inplace"):
        vmap(lambda mask: shared.index_put_((mask,), T(1.0)))(UNEQUAL_COUNTS)
    assert not shared.any()


@pytest.mark.parametrize("fn", [lambda x, mask: x[mask], lambda x, mask: assigned(x, (mask,), 0)])
def test_a_batched_mask_is_not_broadcast(fn):
    with pytest.raises(IndexError, match="shape of the mask"):
        vmap(fn)(randn(4, 3, 3), EQUAL_COUNTS[:, :1])


@pytest.mark.parametrize("inner", [itself, gradient])
@pytest.mark.parametrize("values", [T(1.0), torch.ones(2)], ids=["one", "many"])
def test_a_write_through_no_masks_gives_no_rows(values, inner):
    fn = inner(lambda x: assigned(x, (x > 0,), values))
    assert vmap(fn)(torch.ones(0, 3)).shape == (0, 3)


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_writing_one_value_through_a_mask_can_be_traced(mode):
    graph = make_fx(lambda xs: vmap(without_nans)(xs), tracing_mode=mode)(torch.ones(2, 2))
    assert graph(T([[1, math.nan], [2, 3]])).tolist() == [[2, 0], [4, 6]]


@pytest.mark.parametrize(("shape", "dim"), [((4, 5), 0), ((4, 5), -1), ((4,), 0), ((), 0)])
def test_index_select_with_a_0d_index_takes_one_slice(shape, dim):
    select = lambda x, index: x.index_select(dim, index)
    x, indices = torch.randn(shape, dtype=torch.float64), T([2, 0, 3]) * bool(shape)
    assert_vmap_matches_loop(select, x, indices[0])
    for fn in (select, torch.func.grad(lambda x, index: select(x, index).sin().sum())):
        assert_close(vmap(fn, (None, 0))(x, indices), torch.stack([fn(x, i) for i in indices]))


@pytest.mark.parametrize(
    "read", [lambda x, i, j: x[:, i, :, j], lambda x, i, j: x[i, :, j[:, None]]]
)
def test_indices_with_a_slice_between_them_give_a_result_that_can_be_viewed(read):
    assert_vmap_matches_loop(read, randn(2, 3, 4, 3), T([1, 0]), T([2, 1]), views=True)


@pytest.mark.parametrize("order", [(1, 2, 0, 3, 4), (0, 1, 2, 4, 3)], ids=str)
def test_such_a_result_can_be_viewed_as_in_the_loop_wherever_the_batch_lies_in_memory(order):
    x = randn(2, 2, 3, 4, 3).permute(order).contiguous().movedim((0, 1, 2, 3, 4), order)
    read = lambda x: x[T([1, 0]), :, T([0, 1])]
    expected = _views.merges([read(x[0])])
    with batchrules.disabled():
        allowed = _views.merges([vmap(read)(x)], 1) if order[0] else expected
    assert expected & allowed and expected & allowed <= _views.merges([vmap(read)(x)], 1)
