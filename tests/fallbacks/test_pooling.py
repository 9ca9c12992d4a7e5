from functools import partial

import pytest
import torch
import torch.nn.functional as F
from layer_checks import assert_large_batch_matches_stock, assert_matches_stock, itself, rand, randn
from torch.func import jacrev, vmap
from torch.testing import assert_close

import batchrules
from batchrules.testing import assert_vmap_matches_loop


@pytest.mark.parametrize("leading", [(8,), (2, 9)])
def test_max_pool_over_many_channels_matches_the_loop(leading):
    pool = partial(F.max_pool2d, kernel_size=(3, 2), stride=2, padding=1, ceil_mode=True)
    pool, xs = partial(pool, return_indices=True), torch.randn(3, *leading, 5, 6)
    assert_vmap_matches_loop(pool, xs[0])
    assert_large_batch_matches_stock(itself, pool, (0,), xs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("pool", [F.max_pool2d, F.max_pool3d])
def test_max_pool_breaks_ties_as_stock_does_and_stays_contiguous(pool, dtype):
    values = torch.tensor([0, 0, 1, -torch.inf, -torch.inf, -torch.inf, torch.nan], dtype=dtype)
    x = values[torch.randint(7, (3, 17, 9, 6, 6))]
    pool = partial(pool, kernel_size=2, return_indices=True)
    results = assert_large_batch_matches_stock(itself, pool, (0,), x, equal_nan=True)
    assert all(each.is_contiguous() for each in results)


@pytest.mark.parametrize("leading", [(3,), (2, 3)])
@pytest.mark.parametrize("dims", [2, 3])
def test_fractional_max_pool_matches_the_loop(dims, leading):
    def pool(x, samples):
        fn = F.fractional_max_pool2d if dims == 2 else F.fractional_max_pool3d
        return fn(x, 2, 3, return_indices=True, _random_samples=samples)

    samples = rand(*(1, *leading)[-2:], dims)
    assert_vmap_matches_loop(pool, randn(*leading, *[6, 7, 5][:dims]), samples)


@pytest.mark.parametrize("leading", [(3,), (2, 3)])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_unpooling_matches_the_loop(dims, leading):
    pool, unpool = (getattr(F, f"max_{name}{dims}d") for name in ("pool", "unpool"))
    values, indices = pool(randn(*leading, *[4, 6, 2][:dims]), 2, return_indices=True)
    assert_vmap_matches_loop(partial(unpool, kernel_size=2), values, indices)


def test_the_jacobian_of_unpooling_takes_channels_last_indices():
    x = randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    values, indices = F.max_pool2d(x, 2, return_indices=True)
    unpool = partial(F.max_unpool2d, indices=indices, kernel_size=2)
    assert_close(jacrev(unpool)(values), torch.autograd.functional.jacobian(unpool, values))


def test_unpooling_follows_autocast():
    values, indices = F.max_pool2d(torch.randn(3, 2, 4, 4).bfloat16(), 2, return_indices=True)
    with torch.autocast("cpu"):
        assert_matches_stock(
            itself, partial(F.max_unpool2d, kernel_size=2), (0, 0), values, indices
        )


def test_an_unpooling_index_past_its_plane_is_named():
    indices = torch.zeros(2, 1, 2, 2, dtype=torch.long)
    indices[0, 0, 1, 1] = 16
    with pytest.raises(IndexError, match=r"indices\[0, 1, 1\] of example 0 is 16"):
        vmap(partial(F.max_unpool2d, kernel_size=2))(randn(2, 1, 2, 2), indices)


def test_unpooling_keeps_channels_last():
    x, indices = F.max_pool2d(randn(2, 3, 4, 6), 2, return_indices=True)
    unpool = lambda x, indices: F.max_unpool2d(x.movedim(-1, 1), indices, 2)
    assert_vmap_matches_loop(unpool, x.movedim(1, -1), indices, views=True)


def test_the_gradient_of_unpooling_is_contiguous_if_only_the_values_are_channels_last():
    x, indices = torch.randn(3, 1, 2, 2, 4).movedim(-1, 2), torch.arange(4).view(2, 2)
    indices = indices.repeat(1, 4, 1, 1)
    gradient = torch.func.grad(lambda x: F.max_unpool2d(x, indices, 2).square().sum())
    flat = lambda x: gradient(x).view(-1)
    with batchrules.disabled():
        expected = torch.stack([flat(each) for each in x])
    torch.testing.assert_close(torch.vmap(flat)(x), expected)
