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
