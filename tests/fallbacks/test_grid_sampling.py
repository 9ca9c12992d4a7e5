import pytest
import torch.nn.functional as F
from derivative_checks import assert_derivatives, rand


@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "dims"), [("bilinear", 3), ("nearest", 2), ("bicubic", 2)])
def test_grid_sample_has_its_derivatives(mode, dims, padding, align):
    image, grid = rand(2, 2, *[3, 4, 1][:dims]), rand(2, *[3] * dims, dims)
    assert_derivatives(lambda x, grid: F.grid_sample(x, grid, mode, padding, align), image, grid)
