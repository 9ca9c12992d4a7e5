"""Cases for rules.py: common ops, most of which only pass a check in C++ on their way to stock."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from layer_cases import with_gradients
from tensor_cases import Cases, aten, call, merged
from torch import nn
from torch.func import grad


def calls(names: str, *args: object, **kwargs: object) -> Cases:
    return merged(*(call(name, *args, **kwargs) for name in names.split()))


def cases(batch: int, scale: int) -> Cases:
    families = (arithmetic, shapes, matrices, losses, images, sequences, parts)
    return merged(*(family(batch, 32 * scale) for family in families))


def arithmetic(batch: int, n: int) -> Cases:
    x = torch.rand(batch, n, n) + 0.1
    whole = (x * 8).long() + 1
    return merged(
        calls("__lshift__.Tensor __rshift__.Tensor gcd lcm", whole, whole),
        *(
            calls(f"bitwise_{op}.Tensor bitwise_{op}_.Tensor", whole, whole)
            for op in ("and", "or", "xor")
        ),
        calls("bitwise_left_shift.Tensor bitwise_right_shift.Tensor", whole, whole),
        calls("add.Tensor add_.Tensor sub.Tensor rsub.Tensor mul.Tensor div.Tensor", x, x),
        calls("clamp_max.Tensor clamp_min.Tensor copysign.Tensor fmod.Tensor xlogy.Tensor", x, x),
        calls("ldexp.Tensor pow.Tensor_Tensor remainder.Tensor special_xlog1py", x, x),
        calls("atan2 complex dist floor_divide fmax fmin heaviside hypot logaddexp", x, x),
        calls("logaddexp2 maximum minimum nextafter polar _prelu_kernel logit_backward", x, x),
        calls("hardsigmoid_backward hardswish_backward sigmoid_backward tanh_backward", x, x),
        calls("hardshrink_backward softshrink_backward threshold_backward", x, x, 0.5),
        call("div.Tensor_mode", x, x, rounding_mode="floor"),
        calls("addcdiv clamp.Tensor lerp.Tensor", x, x, x),
        call("cosine_similarity", x, x),
        calls("logsumexp frobenius_norm.dim", x, [1]),
        call("prod", x[:, 0]),
        call("prod.dim_int", x, 1),
        call("rms_norm", x, [n]),
        call("hardtanh_backward", x, x, 0, 1),
        call("leaky_relu_backward", x, x, 0.1, False),
        calls("fft_fft fft_ifft fft_rfft fft_irfft fft_hfft fft_ihfft", x),
        *(calls(f"fft_fft{d} fft_ifft{d} fft_rfft{d} fft_irfft{d}", x) for d in "2n"),
    )


def shapes(batch: int, n: int) -> Cases:
    x = torch.randn(batch, n, n)
    row, rows, mask = x[:, 0], x[:, 0].argsort(), x[0] > 0
    differentiable = {
        "select": (lambda x: x[1], x),
        "slice": (lambda x: x[1:], x),
        "diagonal": (torch.diagonal, x),
        "unfold": (lambda x: x.unfold(0, 4, 2), x),
        "index": (lambda x, rows: x[rows], x, rows),
        "index_put": (lambda x, rows: x.index_put((rows,), x), x, rows),
        "masked_scatter": (lambda x: x.masked_scatter(mask, x), x),
        "shared mask": (lambda x: x.masked_select(mask), x),
    }
    return merged(
        with_gradients(differentiable),
        calls("alias clone detach ones_like zeros_like rand_like randn_like", x),
        calls("rand_like.generator randn_like.generator", x, generator=None),
        call("randint_like.generator", x, 9, generator=None),
        call("randint_like.low_generator_dtype", x, 1, 9, generator=None),
        calls("view view_copy _unsafe_view", x, [n * n]),
        call("_to_copy", x, dtype=torch.float64),
        {"detach_": (lambda x: x.clone().detach_(), x)},
        call("full_like", x, 2),
        call("roll", x, [1], [0]),
        call("index_select", x, 0, rows),
        call("select_scatter", x, row, 0, 1),
        call("slice_scatter", x, x[:, 1:], 0, 1),
        {
            "cat": (lambda x: torch.cat([x, x]), x),
            "empty_like": (lambda x: torch.empty_like(x).zero_(), x),
            "as_strided_": (lambda x: x.clone().as_strided_([n], [1]), x),
        },
    )


def matrices(batch: int, n: int) -> Cases:
    x = torch.randn(batch, n, n)
    a, v, stack = x @ x.mT / n + torch.eye(n), x[:, 0].clone(), x.view(batch, 4, n // 2, n // 2)
    return merged(
        calls("mm matmul linear linalg_vecdot linalg_solve cdist", a, x),
        calls("dot vdot", v, v),
        call("mv", a, v),
        call("bmm", stack, stack),
        call("addmm", a, a, a),
        call("addmv", v, a, v),
        call("addbmm", stack[:, 0], stack, stack),
        call("baddbmm", stack, stack, stack),
        calls("inverse linalg_inv pinverse trace linalg_cholesky linalg_cond _lu_with_info", a),
        calls("linalg_eigh linalg_eigvals linalg_eigvalsh linalg_svd linalg_svdvals svd", a),
        call("linalg_tensorinv", a, 1),
        call("addr", a, v, v),
        call("cross", x[..., :3], a[..., :3], 1),
        call("linalg_matrix_norm", a, 1),
        call("nuclear_norm", a),
        call("nuclear_norm.dim", a, [0, 1]),
        call("inner", v, v),
        call("tensordot", a, x, [1], [0]),
        {"linalg_multi_dot": (lambda a: torch.linalg.multi_dot([a, a, a]), a)},
        call("linalg_matrix_rank.atol_rtol_float", a),
    )


def losses(batch: int, n: int) -> Cases:
    x, y = torch.rand(2, batch, n, n)
    labels, signs = x.argmax(2), (y - 0.5).sign()
    names = "binary_cross_entropy binary_cross_entropy_with_logits huber_loss l1_loss mse_loss"
    pairs = {name: (getattr(F, name), x, y) for name in f"{names} smooth_l1_loss".split()}
    return with_gradients(
        pairs
        | {
            "poisson_nll_loss": (F.poisson_nll_loss, x, y),
            "cosine_embedding_loss": (F.cosine_embedding_loss, x, y, signs[:, 0]),
            "hinge_embedding_loss": (F.hinge_embedding_loss, x, signs),
            "cross_entropy": (F.cross_entropy, x, labels),
            "nll_loss2d": (F.nll_loss, x[:, :, :, None, None], labels[:, :, None, None]),
        }
    )


def images(batch: int, n: int) -> Cases:
    x = torch.randn(batch, 1, 4, n // 2, n // 2)
    layers: Cases = {}
    for dims, each in enumerate((x.flatten(3), x, x.unflatten(3, (4, -1))), 1):
        kernel, linear = torch.randn(4, 4, *[3] * dims), ("linear", "bilinear", "trilinear")
        options = {
            "adaptive_avg_pool": {"output_size": 2},
            "adaptive_max_pool": {"output_size": 2},
            "avg_pool": {"kernel_size": 2},
            "max_pool": {"kernel_size": 2, "stride": 1},
            "conv": {"weight": kernel},
            "conv_transpose": {"weight": kernel},
        }
        for name, given in options.items():
            layers[f"{name}{dims}d, 4 channels"] = (
                partial(getattr(F, f"{name}{dims}d"), **given),
                each,
            )
        same = partial(getattr(F, f"conv{dims}d"), weight=kernel, padding="same")
        layers[f"conv{dims}d, same"] = same, each
        for mode in ("reflect", "replicate"):
            layers[f"{mode} {dims}d"] = partial(F.pad, pad=[1, 1] * dims, mode=mode), each
        for mode in ("nearest", linear[dims - 1], *["bicubic"] * (dims == 2)):
            layers[f"{mode} {dims}d"] = partial(F.interpolate, scale_factor=1.5, mode=mode), each
        if dims > 1:
            grid = torch.rand(batch, *each.shape[1:2], *each.shape[3:], dims)
            layers[f"grid_sample {dims}d"] = partial(F.grid_sample, align_corners=True), each, grid
    for mode in ("bilinear", "bicubic"):
        layers[f"{mode}, antialiased"] = (
            partial(F.interpolate, size=8, mode=mode, antialias=True),
            x,
        )
    gain, stats = torch.ones(4), (torch.zeros(batch, 4), torch.ones(batch, 4))
    layers |= {
        "pixel_shuffle": (nn.PixelShuffle(2), x),
        "channel_shuffle": (nn.ChannelShuffle(2), x),
        "im2col": (nn.Unfold(2), x),
        "prelu": (partial(F.prelu, weight=gain), x),
    }
    gains, geometry = gain.expand(batch, 4), ([1, 1], [0, 0], [1, 1], False, [0, 0], 1)

    def updated(op: Callable[..., Any], *rest: bool) -> tuple[Any, ...]:
        def fn(x: torch.Tensor, *running: torch.Tensor) -> tuple[torch.Tensor, ...]:
            copies = [each.clone() for each in running]
            return op(x, gain, gain, *copies, *rest, 0.1, 1e-5)[0], *copies

        return fn, x, *stats

    return merged(
        with_gradients(layers),
        call("pixel_unshuffle", x, 2),
        call("_convolution", x, torch.randn(batch, 4, 4, 3, 3), None, *geometry, *[False] * 4),
        call("_native_batch_norm_legit.no_stats", x, gains, gains, True, 0.1, 1e-5),
        call("batch_norm_backward", x, x, gains, *stats, *stats, False, 1e-5, [True] * 3, gains),
        {
            "_native_batch_norm_legit": updated(aten._native_batch_norm_legit, True),
            "batch_norm, functional": updated(aten._native_batch_norm_legit_functional, True),
            "batch_norm, no training": updated(aten._native_batch_norm_legit_no_training),
            "_batch_norm_no_update": updated(aten._batch_norm_no_update),
            "_batch_norm_with_update": updated(aten._batch_norm_with_update),
        },
    )


def parts(batch: int, n: int) -> Cases:
    """Ops that torch's own code calls, on routes that the cases above do not take."""
    x, gain, classes = torch.randn(batch, n, 2, 16), torch.ones(2), torch.randn(8, 16)
    rows, picks = x[:, :, 0].clone(), torch.randint(n, (batch, n))
    norms, stats = rows.norm(dim=2, keepdim=True), x[..., :1, 0].abs()
    labels, frames, counts = torch.tensor([[1, 2], [2, 3]]), [n, n], [2, 2]
    bags, sizes = torch.arange(n) // 2, torch.full((n // 2,), 2)
    kernel = torch.randn(3, 16, 16)

    def ctc(x: torch.Tensor, *lengths: object) -> torch.Tensor:
        loss, alpha = aten._ctc_loss(x, labels, *lengths)
        return aten._ctc_loss_backward(loss, x, labels, *lengths, loss, alpha, 0)

    def lstm_jacobian(x: torch.Tensor) -> torch.Tensor:
        return torch.autograd.grad(states, steps, x, retain_graph=True)[0]

    steps = x[0].clone().requires_grad_()
    states = nn.LSTM(16, 16)(steps)[0]
    chunked = {}
    if hasattr(nn, "LinearCrossEntropyOptions"):
        for how in ("mean", "none"):
            loss = partial(
                F.linear_cross_entropy, reduction=how, options=nn.LinearCrossEntropyOptions()
            )
            chunked[f"linear_cross_entropy, {how}"] = (
                lambda x, t, loss=loss: loss(x, classes, t),
                rows,
                picks % 8,
            )
    return merged(
        call("norm_except_dim", rows),
        call("embedding_renorm", rows, picks, 1.0, 2.0),
        call("_weight_norm_interface_backward", rows, rows, norms, norms, 0),
        chunked,
        {
            "_ctc_loss": (lambda x: ctc(x, frames, counts), x.log_softmax(3)),
            "_ctc_loss.Tensor": (
                lambda x: ctc(x, *map(torch.tensor, (frames, counts))),
                x.log_softmax(3),
            ),
            "mkldnn_rnn_layer_backward": (lstm_jacobian, x),
            "_index_put_impl_": (
                lambda x, i: aten._index_put_impl_(x.clone(), [i], x, True),
                rows,
                picks,
            ),
            "_nested_tensor_from_mask": (
                lambda x: aten._nested_tensor_from_mask(x, x[..., 0] < 9).to_padded_tensor(0),
                x,
            ),
            "_pack_padded_sequence_backward": (
                lambda x: aten._pack_padded_sequence_backward(x, [n // 2, 2, 16], sizes, False),
                rows,
            ),
            "conv_tbc_backward": (
                lambda x: aten.conv_tbc_backward(x, x, kernel, kernel[0, 0], 1),
                x,
            ),
            "native_group_norm_backward": (
                lambda x, s: aten.native_group_norm_backward(
                    x, x, s, s, gain, n, 2, 16, 1, [True] * 3
                ),
                x,
                stats,
            ),
            "_embedding_bag_dense_backward": (
                lambda x, i: aten._embedding_bag_dense_backward(
                    x[: n // 2], i, bags, sizes, sizes, n, False, 0, None
                ),
                rows,
                picks,
            ),
        },
    )


def sequences(batch: int, n: int) -> Cases:
    """Stock refuses most of these. benchmarks/recurrent.py and ctc.py compare them with a loop."""
    x, lengths = torch.randn(batch, n // 4, 2, 16), torch.tensor([n // 4, 3])
    state, labels = x[:, 0], torch.randint(1, 16, (2, 2))
    pack = partial(nn.utils.rnn.pack_padded_sequence, lengths=lengths)
    unpack = nn.utils.rnn.pad_packed_sequence
    layers: Cases = {}
    relu = {"nonlinearity": "relu"}
    for name, options in (("LSTM", {}), ("GRU", {}), ("RNN", {}), ("RNN", relu)):
        layer, cell = (
            getattr(nn, each)(16, 16, **options).requires_grad_(False)
            for each in (name, f"{name}Cell")
        )
        step = (
            (lambda x, cell=cell: cell(x, (x, x))[0])
            if name == "LSTM"
            else (lambda x, cell=cell: cell(x, x))
        )
        label = " ".join([name, *options.values()])
        layers[label] = lambda x, layer=layer: layer(x)[0], x
        layers[f"{label}, packed"] = lambda x, layer=layer: unpack(layer(pack(x))[0])[0], x
        layers[f"{label}, cell"] = step, state
    layers["ctc_loss"] = lambda x: F.ctc_loss(x.log_softmax(2), labels, lengths, lengths * 0 + 2), x
    layers["ctc_loss, lists"] = lambda x: F.ctc_loss(x.log_softmax(2), labels, [3, 3], [2, 2]), x
    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval().requires_grad_(False)
    encoder, padding = nn.TransformerEncoder(block, 1).eval(), torch.zeros(n // 4, 2).bool()
    return with_gradients(layers) | {
        "multi-head attention": (lambda x: block.self_attn(x, x, x), x),
        "encoder layer": (block, x),
        "encoder": (lambda x: encoder(x, src_key_padding_mask=padding), x),
        "flash attention": (
            grad(lambda x: aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)[0].sum()),
            x.transpose(1, 2)[:, None],
        ),
    }
