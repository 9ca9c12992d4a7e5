"""An example that runs alone gets the gradient that it gets in a batch."""

import math
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import batchrules
from batchrules._core import chains

pytestmark = pytest.mark.filterwarnings("ignore:.*one at a time", "ignore:.*nested tensors")

NO_LAST_CLASS = torch.tensor([0, 0, 0, 0, -math.inf])


def assert_alike(loss, params, *batch):
    def alone(params, x, *rest):
        x.detach().float().numpy()  # only a loop can do this
        return loss(params, x, *rest)

    with batchrules.audit(strict=True):
        want = batchrules.per_sample_grad(loss)(params, *batch)
    got = batchrules.per_sample_grad(alone)(params, *batch)
    assert_close(got, want, rtol=1e-5, atol=1e-5)  # NaN fails too


def masked_ctc(w, x):
    return F.ctc_loss((x @ w + NO_LAST_CLASS).log_softmax(-1), torch.tensor([[1, 2]]), [9], [2])


def test_ctc_with_a_masked_class_has_a_finite_gradient():
    assert_alike(masked_ctc, torch.randn(4, 5), torch.randn(3, 9, 1, 4))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_with_our_ctc(reentrant):
    def loss(w, x):
        x.numpy()
        return checkpoint(masked_ctc, w, x, use_reentrant=reentrant)

    w, xs = torch.randn(4, 5), torch.randn(3, 9, 1, 4)
    want = batchrules.per_sample_grad(masked_ctc)(w, xs)
    assert_close(batchrules.per_sample_grad(loss)(w, xs), want)


class PassingOn(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.namespace == "aten"
        return op(*args, **kwargs or {})


def test_other_threads_and_later_code_keep_torchs_ops():
    w, x, found = torch.randn(4, 5, requires_grad=True), torch.randn(9, 1, 4), []
    is_stock = lambda: found.append(bool(torch.autograd.grad(masked_ctc(w, x), w)[0].isnan().any()))
    with chains.looped_example():
        is_stock()
        (thread := threading.Thread(target=is_stock)).start()
        thread.join()
    is_stock()
    with PassingOn():
        is_stock()
    assert found == [False, True, True, True]


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("option", ["scale_grad_by_freq", "include_last_offset"])
@pytest.mark.parametrize("padding", [None, -1])
def test_bags_count_as_in_a_batch(mode, option, padding):
    offsets, options = torch.tensor([0, 3, 6]), {"mode": mode, option: True, "padding_idx": padding}

    def loss(w, ids):
        with FlopCounterMode(display=False):  # a dispatch mode changes how Python kernels are found
            return F.embedding_bag(ids, w, offsets, **options).sin().sum()

    assert_alike(loss, torch.randn(5, 3), torch.randint(5, (4, 9)))


@pytest.mark.parametrize(
    "options",
    [
        {"attn_mask": torch.tensor([[0], [torch.finfo().min], [0]]).expand(3, 3)},
        {"is_causal": True, "scale": -1.0},
    ],
)
def test_attention_where_the_fused_kernel_fails(options):
    loss = lambda w, x: F.scaled_dot_product_attention(x @ w, x, x @ w.T, **options).sin().sum()
    assert_alike(loss, torch.randn(4, 4) / 2, torch.randn(3, 1, 2, 3, 4))


@pytest.mark.parametrize(
    "options",
    [
        {"mask": torch.arange(25.0).view(5, 5).sin(), "is_causal": False},
        {"src_key_padding_mask": torch.arange(5)[None] > 2},
    ],
)
def test_a_frozen_encoder_on_its_fast_path(options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1).eval().requires_grad_(False)
    loss = lambda w, x: (encoder(x, **options) @ w).sin().sum()
    assert_alike(loss, torch.randn(8) / 4, torch.randn(3, 1, 5, 8))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_recurrent_layers_round_as_in_a_batch(kind, packs, dtype):
    layer = kind(4, 6).to(dtype)

    def loss(params, x):
        x = nn.utils.rnn.pack_padded_sequence(x, [20, 9]) if packs else x
        with torch.autocast("cpu", enabled=dtype == torch.float32):
            output, _ = functional_call(layer, params, (x,))
        return (output.data if packs else output).float().sin().sum()

    assert_alike(loss, dict(layer.named_parameters()), torch.randn(3, 20, 2, 4, dtype=dtype))


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w, b: F.linear(x[0], w, b),
        lambda x, w, b: F.linear(x.view(2, 4, 8, 8), w, b),
        lambda x, w, b: F.linear(x.view(8, 64).T, w, b),
        lambda x, w, b: F.layer_norm(x, (8,), w[0], b),
    ],
    ids=["vector", "four dims", "transposed", "layer norm"],
)
def test_common_layers_round_as_in_a_batch(layer):
    loss = lambda params, x: layer(x, *params).float().sin().sum()
    params = torch.randn(8, 8).bfloat16(), torch.randn(8).bfloat16()
    assert_alike(loss, params, torch.randn(3, 64, 8).bfloat16())


def test_a_bias_that_autocast_narrows_for_several_uses():
    def loss(bias, x):
        with torch.autocast("cpu"):
            for _ in range(5):
                x = F.linear(x, torch.eye(8), bias).tanh()
        return x.float().sum()

    assert_alike(loss, torch.randn(8), torch.randn(3, 4, 8))


def test_a_grouped_convolution_of_one_permuted_image():
    loss = lambda w, x: F.conv2d(x.permute(2, 0, 1)[None], w, groups=2).sin().sum()
    weight = torch.randn(4, 2, 3, 3).double().contiguous(memory_format=torch.channels_last)
    assert_alike(loss, weight, torch.randn(3, 6, 6, 4).double())


def test_grid_sample_survives_nan_in_the_grid():
    grids = torch.rand(3, 1, 2, 2, 2).index_fill(2, torch.tensor([0]), math.nan)
    options = {"padding_mode": "border", "align_corners": False}
    loss = lambda image, grid: F.grid_sample(image, grid, **options).sum()
    assert_alike(loss, torch.randn(1, 1, 4, 4), grids)


def test_a_wrapped_diagonal_is_filled_in_any_layout():
    loss = lambda w, x: (x.T.clone().fill_diagonal_(2, wrap=True) * w).sum()
    assert_alike(loss, torch.randn(7, 3), torch.randn(2, 3, 7))


def test_ldl_solve_broadcasts_its_pivots():
    a = torch.randn(1, 3, 3)
    factors = torch.linalg.ldl_factor(a @ a.mT + torch.eye(3))
    loss = lambda w, x: (torch.linalg.ldl_solve(*factors, x) * w).sum()
    assert_alike(loss, torch.randn(3, 2), torch.randn(2, 4, 3, 2))
