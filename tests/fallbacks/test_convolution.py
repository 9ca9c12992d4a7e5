import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_checks import (
    OUTER,
    assert_large_batch_matches_stock,
    assert_matches_stock,
    itself,
    randn,
)
from torch.func import grad, vmap

from batchrules.fallbacks import convolution
from batchrules.testing import assert_vmap_matches_loop

# The function, then the shapes of its input and weight.
LAYERS = {
    "columns": (partial(F.conv2d, stride=(2, 1), padding=1, groups=2), (2, 4, 4, 3), (6, 2, 2, 3)),
    "long_columns": (partial(F.conv1d, stride=2, padding=5), (1, 2, 12), (6, 2, 9)),
    "grouped": (F.conv2d, (1, 2, 40, 40), (1, 2, 4, 4)),
    "tall": (partial(F.conv2d, stride=(1, 2), padding=(5, 1)), (2, 1, 31, 40), (16, 1, 11, 7)),
    "depthwise": (partial(F.conv1d, padding=4, groups=3), (2, 3, 11), (3, 1, 9)),
    "transposed": (partial(F.conv_transpose1d, stride=3, output_padding=2), (2, 2, 4), (2, 3, 2)),
}


def per_sample(conv):
    return grad(lambda *args: conv(*args).sin().sum(), argnums=(0, 1, 2))


@pytest.mark.parametrize("name", LAYERS)
def test_convolution_matches_the_loop(name):
    conv, x, weight = LAYERS[name]
    x, weight = randn(*x), randn(*weight)
    assert_vmap_matches_loop(conv, x, weight, randn(conv(x, weight).shape[1]))


@pytest.mark.parametrize("outer", OUTER)
@pytest.mark.parametrize("name", LAYERS)
def test_per_sample_weight_gradients_are_differentiable(name, outer):
    conv, x, weight = LAYERS[name]
    weight_grad = grad(lambda x, weight: conv(x, weight).sin().sum(), argnums=1)
    assert_large_batch_matches_stock(outer, weight_grad, (0, None), randn(3, *x), randn(*weight))


@st.composite
def layers(draw):
    dims, transposed = draw(st.integers(1, 3)), draw(st.booleans())

    def each_dim(low, high):
        return draw(st.lists(st.integers(low, high), min_size=dims, max_size=dims))

    n, groups = draw(st.integers(1, 2)), draw(st.integers(1, 3))
    inputs, outputs = draw(st.sampled_from([(1, 1), (1, 1), (1, 2), (3, 2)]))
    kernel, stride, dilation = each_dim(1, 12 // dims), each_dim(1, 3), each_dim(1, 2)
    reach = [(k - 1) * d for k, d in zip(kernel, dilation, strict=True)]
    padding = [draw(st.integers(0, r // 2)) for r in reach]
    size = [r + extra for r, extra in zip(reach, each_dim(1, 4), strict=True)]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        options["output_padding"] = [draw(st.integers(0, s - 1)) for s in stride]
    conv = partial(getattr(F, f"conv{'_transpose' * transposed}{dims}d"), **options)
    weight = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    size[0] += 64 // math.prod(size)  # or a large batch would need very many examples
    return conv, (3, n, groups * inputs, *size), (*weight, *kernel), (groups * outputs,)


@settings(max_examples=40)
@given(layers(), st.booleans(), st.sampled_from([torch.float32, torch.float64]))
def test_every_way_to_the_weight_gradient_is_right_for_any_layer(layer, columns, dtype):
    conv, *shapes = layer
    args = [0.3 * torch.randn(shape, dtype=dtype) for shape in shapes]
    tolerances = {"atol": 1e-3, "rtol": 1e-3} if dtype == torch.float32 else {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "_columns_pay", lambda *_: columns)
        grads = assert_large_batch_matches_stock(
            itself, per_sample(conv), (0, None, None), *args, **tolerances
        )
    assert all(each.is_contiguous() for each in grads)


@pytest.mark.parametrize("name", LAYERS)
def test_a_float32_layer_keeps_its_precision_inside_autocast(name):
    conv, x, weight = LAYERS[name]

    def exact(x, weight):
        with torch.autocast("cpu", enabled=False):
            return conv(x, weight).square().mean()

    args = torch.randn(3, *x), torch.randn(weight)
    with torch.autocast("cpu"):
        assert_large_batch_matches_stock(
            itself, grad(exact, 1), (0, None), *args, atol=1e-4, rtol=1e-4
        )


def test_a_bad_convolution_gets_stocks_error():
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        vmap(LAYERS["depthwise"][0], (0, None))(randn(3000, 1, 4, 11), randn(3, 1, 9))


def test_conv_tbc_matches_the_loop():
    assert_vmap_matches_loop(partial(F.conv_tbc, pad=1), randn(5, 2, 4), randn(2, 4, 3), randn(3))


@pytest.mark.parametrize(("steps", "taps", "pad"), [(5, 2, 1), (2, 7, 3), (3, 1, 2)])
def test_conv_tbc_does_not_multiply_the_padding(steps, taps, pad):
    xs, weight, bias = randn(20, steps, 2, 4), randn(taps, 4, 3), randn(3)
    weight[0, 0, 0] = torch.inf
    conv = lambda x: torch.conv_tbc(x, weight, bias, pad)
    torch.testing.assert_close(torch.vmap(conv)(xs), torch.stack([conv(x) for x in xs]))


def test_conv_tbc_backward_is_batched_after_a_plain_forward(no_fallback):
    args = [each.requires_grad_() for each in (randn(5, 2, 4), randn(2, 4, 3), randn(3))]
    pullback = partial(torch.autograd.grad, F.conv_tbc(*args, 1), args, retain_graph=True)
    assert_matches_stock(itself, pullback, (0,), randn(3, 6, 2, 3))


def test_unfold_and_fold_match_the_loop():
    assert_vmap_matches_loop(lambda x: F.fold(F.unfold(x, 2).sin(), 4, 2), randn(2, 2, 4, 4))


def test_conv_tbc_takes_a_bias_of_another_dtype():
    x, weight, bias = (
        torch.randn(2, 5, 2, 3).double(),
        torch.randn(2, 3, 4).double(),
        torch.randn(4),
    )
    conv = lambda x: torch.conv_tbc(x, weight, bias, 1)
    torch.testing.assert_close(torch.vmap(conv)(x), torch.stack([conv(each) for each in x]))
