import math

import pytest
import torch
from torch.testing import assert_close

from batchrules import clipped_grad
from batchrules._per_sample.arithmetic import row_products


def clip(gradients, max_norm, chunk_size=None):
    """Run clipped_grad on a loss whose per-sample gradients are the given list of tensors."""
    params = [torch.zeros_like(g[0]) for g in gradients]

    def loss_fn(params, example):
        return sum((w * g.conj()).real.sum() for w, g in zip(params, example, strict=True))

    return clipped_grad(loss_fn, max_norm, chunk_size)(params, gradients)


@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [
        *[(torch.float16, e) for e in (-24, 0, 13)],
        *[(torch.bfloat16, e) for e in (-120, 0, 120)],
        *[(torch.float32, e) for e in (-140, -75, -64, 0, 62, 120)],
        *[(torch.float64, e) for e in (-1000, -540, 0, 540, 1000)],
    ],
)
def test_norms_and_clipping_hold_at_any_scale(dtype, exponent):
    scale = 2.0**exponent
    first = torch.tensor([[3 * scale], [0.0]], dtype=dtype)
    second = torch.tensor([[4 * scale, 0.0], [0.0, 0.0]], dtype=dtype)
    for size in (1, 2):  # without and with a zero gradient beside it
        grads, norms, _ = clip([first[:size], second[:size]], 1.0)
        assert norms.dtype == torch.promote_types(dtype, torch.float32)
        assert norms.tolist() == pytest.approx([5 * scale, 0][:size], rel=1e-6, abs=0)
        want = torch.tensor([3.0, 4, 0], dtype=torch.float64) * min(scale, 0.2)
        assert_close(
            torch.cat(grads), want.to(norms.dtype), rtol=torch.finfo(norms.dtype).eps, atol=0
        )


def test_a_norm_past_the_range_of_its_dtype_saturates_and_still_clips():
    grads, norms, _ = clip([torch.full((1, 4), 3e38)], 1.0)
    assert norms.item() == torch.finfo(torch.float32).max
    assert_close(grads, [torch.full((4,), 0.5)])


def test_a_tiny_max_norm_does_not_flush_a_large_gradient_to_zero():
    grads = clip([torch.full((1, 4), 1e18)], 1e-30).grads
    assert_close(grads, [torch.full((4,), 5e-31)], rtol=1e-6, atol=0)


def test_the_float32_norm_of_millions_of_entries_is_accurate():
    gradient = torch.full((1, 3_000_001), 0.1)
    want = gradient.double().norm().item()
    assert clip([gradient], 1.0).norms.item() == pytest.approx(want, rel=2e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_sums_do_not_stall_between_chunks(dtype):
    gradients = torch.tensor([4096.0] + [1] * 32, dtype=dtype)[:, None]
    assert_close(clip([gradients], math.inf, 1).grads, [gradients.float().sum(0)], rtol=0, atol=0)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("max_norm", [1.0, math.inf])
@pytest.mark.parametrize("chunk_size", [None, 1, 2])
def test_a_non_finite_example_adds_nothing_and_shows_in_norms(bad, max_norm, chunk_size):
    gradients = [torch.randn(4, 3), torch.randn(4, 2, 2)]
    gradients[1][2, 0, 1] = bad
    got = clip(gradients, max_norm, chunk_size)
    want = clip([g[[0, 1, 3]] for g in gradients], max_norm)
    assert_close(got.grads, want.grads)
    assert_close(got.norms[[0, 1, 3]], want.norms)
    assert_close(got.norms[2].item(), abs(bad), equal_nan=True)


@pytest.mark.parametrize("scale", [1.0, 1e200], ids=["plain", "rescaled"])
def test_dtypes_may_be_mixed_or_complex(scale):
    gradients = [
        torch.tensor([[0.0]], dtype=torch.float16),
        torch.tensor([[3j * scale]], dtype=torch.complex128),
        torch.tensor([4 * scale], dtype=torch.float64),
    ]
    grads, norms, _ = clip(gradients, 1.0)
    assert_close(norms, gradients[2] * 1.25)
    assert_close(grads, [gradients[0][0].float(), *(g[0] / (5 * scale) for g in gradients[1:])])


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (0, 3, 1, 2), (2, 0, 1, 3), (3, 2, 1, 0)])
def test_gradients_may_have_any_strides(order):
    dense = torch.randn(2, 7, 11, 19)
    strided = torch.empty_permuted(dense.shape, order).copy_(dense)
    assert_close(clip([strided], 1.0).grads, [sum(g / g.norm() for g in dense)])


def test_autocast_does_not_round_the_sum():
    gradients = [torch.randn(6, 50)]
    with torch.autocast("cpu"):
        got = clip(gradients, 1.0)
    assert_close(got, clip(gradients, 1.0), rtol=0, atol=0)


@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize("length", [8192, 12288, 20001])
def test_products_of_long_rows_match_float64(rows, length):
    first, second = torch.rand(rows, length), torch.rand(rows + 1, length)
    assert_close(row_products(first, second), (first.double() @ second.double().T).float())
