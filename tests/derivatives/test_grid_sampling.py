import pytest
import torch
import torch.nn.functional as F
from derivative_checks import assert_derivatives, rand


@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "dims"), [("bilinear", 3), ("nearest", 2), ("bicubic", 2)])
def test_grid_sample_has_its_derivatives(mode, dims, padding, align):
    image, grid = rand(2, 2, *[3, 4, 1][:dims]), rand(2, *[3] * dims, dims)
    assert_derivatives(lambda x, grid: F.grid_sample(x, grid, mode, padding, align), image, grid)


def test_cudnns_grid_sampler_has_forward_mode():
    op, options = torch.ops.aten.cudnn_grid_sampler.default, (0, 0, True)
    args = rand(2, 2, 3, 4), rand(2, 3, 3, 2)
    native = lambda image, grid: torch.grid_sampler_2d(image, grid, *options)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(op, native, "CPU")
        got = torch.func.jvp(op, args, args)
    torch.testing.assert_close(got, torch.func.jvp(native, args, args))


def test_a_nan_pixel_does_not_reach_the_tangent_of_a_point_that_is_partly_outside():
    image, grid = rand(1, 1, 3, 3), torch.tensor([[[[0.9, 0.9]]]]).double()
    tangent = lambda image: torch.func.jvp(
        lambda grid: F.grid_sample(image, grid, align_corners=False), (grid,), (grid,)
    )
    expected = tangent(image)
    image[0, 0, 0], image[0, 0, :, 0] = torch.nan, torch.nan
    torch.testing.assert_close(tangent(image), expected)
