from functools import partial

import pytest
import torch
import torch.nn.functional as F
from layer_checks import randn
from simulated_device import KERNELS, to_simulated
from version_marks import HAS_LANCZOS

from batchrules.testing import assert_vmap_matches_loop


@pytest.mark.parametrize(
    ("mode", "dims"),
    [
        *((mode, dims) for mode in ("nearest", "nearest-exact", "area") for dims in (1, 2, 3)),
        *[("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)],
    ],
)
def test_interpolation_matches_the_loop(mode, dims):
    resize = partial(F.interpolate, scale_factor=1.6, mode=mode)
    assert_vmap_matches_loop(resize, randn(2, 2, *[4, 5, 3][:dims]))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "lanczos"])
def test_antialiased_interpolation_matches_the_loop(mode):
    if mode == "lanczos" and not HAS_LANCZOS:
        pytest.skip("this torch lacks the mode")
    resize = partial(F.interpolate, size=(3, 7), mode=mode, antialias=True)
    assert_vmap_matches_loop(resize, randn(2, 2, 6, 5))


@pytest.mark.parametrize("dims", [2, 3])
def test_a_spatial_transformer_matches_the_loop(dims):
    def warp(x, matrices):
        return F.grid_sample(x, F.affine_grid(matrices, x.shape, False), align_corners=False)

    assert_vmap_matches_loop(warp, randn(2, 2, *[4, 5, 2][:dims]), randn(2, dims, dims + 1))


@pytest.mark.parametrize("dims", [2, 3])
def test_the_grid_alone_may_need_a_gradient(dims):
    gradient = torch.func.grad(lambda x, grid: F.grid_sample(x, grid, align_corners=False).sum(), 1)
    images, grids = randn(3, 1, 2, *[4] * dims), randn(3, 1, *[3] * dims, dims)
    expected = torch.stack(list(map(gradient, images, grids)))
    torch.testing.assert_close(torch.vmap(gradient)(images, grids), expected)


def test_grid_sample_takes_different_batch_dims():
    sample = partial(F.grid_sample, align_corners=True)
    assert_vmap_matches_loop(sample, randn(2, 4, 5, 5), randn(2, 6, 4, 2))


def test_cudnns_grid_sample_takes_different_batch_dims(monkeypatch):
    sample = partial(F.grid_sample, align_corners=True)
    monkeypatch.setitem(KERNELS, torch.ops.aten.cudnn_grid_sampler.default, sample)
    images, grids = randn(3, 2, 4, 5, 5), randn(2, 6, 3, 4, 2)
    got = torch.vmap(torch.cudnn_grid_sampler, (0, 2))(*to_simulated((images, grids)))
    expected = torch.stack([sample(images[i], grids[:, :, i]) for i in range(3)])
    torch.testing.assert_close(got.cpu(), expected)
