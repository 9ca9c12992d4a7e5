from functools import partial

import pytest
import torch
import torch.nn.functional as F
from layer_checks import randn
from loop_checks import looped
from torch.func import grad, vmap
from torch.testing import assert_close

import batchrules

pytestmark = pytest.mark.usefixtures("no_fallback")


def gradients(f, *argnums):
    return grad(lambda *args: f(*args).sin().sum(), argnums)


@pytest.mark.parametrize("in_dims", [(0, 0, None), (0, None, 0), (None, 0, 0)])
@pytest.mark.parametrize(
    ("conv", "dims"),
    [
        (partial(F.conv2d, stride=(1,)), 2),
        (partial(F.conv3d, stride=(2,), padding=(1,), dilation=(2,)), 3),
        (partial(F.conv_transpose2d, stride=(2,), output_padding=(1,)), 2),
    ],
)
def test_one_number_in_a_convolutions_list_serves_every_dim(conv, dims, in_dims):
    batches = randn(3, 1, 4, *[4] * dims), randn(3, 4, 4, *[1] * dims), randn(3, 4)
    args = [x if dim == 0 else x[0] for x, dim in zip(batches, in_dims, strict=True)]
    for f in (conv, gradients(conv, 0, 1, 2)):
        assert_close(vmap(f, in_dims)(*args), looped(f, in_dims)(*args))


@pytest.mark.parametrize("in_dims", [(0, 0, None), (None, 0, None), (0, None, 0)])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_labels_may_be_bytes(in_dims, smoothing):
    loss = partial(F.cross_entropy, label_smoothing=smoothing)
    batches = randn(2, 3, 4), torch.randint(4, (2, 3), dtype=torch.uint8), randn(2, 4).exp()
    x, labels, weight = (x if dim == 0 else x[0] for x, dim in zip(batches, in_dims, strict=True))
    for f in (loss, gradients(loss, 0)):
        expected = looped(f, in_dims)(x, labels.long(), weight)
        assert_close(vmap(f, in_dims)(x, labels, weight), expected)


@pytest.mark.parametrize("padding", ["border", "reflection"])
@pytest.mark.parametrize("align", [False, True])
def test_a_grid_that_is_not_finite_has_the_gradient_of_the_pixels_that_were_read(padding, align):
    f = partial(F.grid_sample, padding_mode=padding, align_corners=align)
    x, grid = randn(2, 1, 1, 3, 4), randn(2, 1, 2, 4, 2)
    bad = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf])
    grid[:, 0, 0, :, 0] = grid[:, 0, 1, :, 1] = bad
    grad_x, grad_grid = vmap(grad(lambda *args: f(*args).sum(), (0, 1)))(x, grid)
    with batchrules.disabled():  # the result is linear in x, so forward passes give its gradient
        pixels = torch.eye(12, dtype=x.dtype).view(1, 12, 3, 4)
        expected = torch.stack([f(pixels, each).sum((2, 3)) for each in grid])
    assert_close(grad_x, expected.view_as(x))
    assert grad_grid.isfinite().all() and not grad_grid[~grid.isfinite()].any()


@pytest.mark.parametrize("dim", [-1, (-1,), 0])
@pytest.mark.parametrize("squeeze", [torch.squeeze, lambda x, dim: x.clone().squeeze_(dim)])
def test_an_example_with_no_dims_is_squeezed_from_either_end(squeeze, dim):
    x = torch.randn(3)
    torch.testing.assert_close(vmap(lambda x: squeeze(x, dim))(x), x)
    torch.testing.assert_close(vmap(grad(lambda x: squeeze(x, dim).sin()))(x), x.cos())
    with pytest.raises((IndexError, RuntimeError), match="out of range"):
        vmap(lambda x: squeeze(x, -2))(x)
