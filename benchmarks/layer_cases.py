"""Losses, embeddings, convolutions, pooling, resampling and norms, as cases for rules.py."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import grad

Case = tuple  # the function, then its batched tensors


def with_gradients(forward: dict[str, Case]) -> dict[str, Case]:
    """Returns each case, and its gradient with respect to its first tensor."""

    def gradient(fn: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return grad(lambda *args: fn(*args).square().sum())

    backward = {f"{name}, grad": (gradient(fn), *args) for name, (fn, *args) in forward.items()}
    return forward | backward


def per_sample(layer: Callable[..., Tensor], weight: tuple[int, ...], *args: Tensor) -> Case:
    """Makes a case of the gradients of `layer(x, weight, ...)` for a shared weight."""
    gradient = grad(lambda w, x, *rest: layer(x, w, *rest).square().sum())
    return partial(gradient, torch.randn(weight)), *args


def losses(batch: int, scale: int) -> dict[str, Case]:
    rows = 16 * scale**2
    x, y, z = torch.randn(3, batch, rows, 50)
    labels = torch.randint(50, (batch, rows))
    label_sets = F.pad(torch.randint(50, (batch, rows, 3)), (0, 47), value=-1)
    return {
        "soft_margin_loss": (F.soft_margin_loss, x, y.sign()),
        "multi_margin_loss": (F.multi_margin_loss, x, labels),
        "multilabel_margin_loss": (F.multilabel_margin_loss, x, label_sets),
        "kl_div": (partial(F.kl_div, reduction="sum"), x, y.softmax(2)),
        "margin_ranking_loss": (F.margin_ranking_loss, x, y, z.sign()),
        "triplet_margin_loss": (F.triplet_margin_loss, x, y, z),
        "gaussian_nll_loss": (F.gaussian_nll_loss, x, y, z.exp()),
        "smoothed cross_entropy": (partial(F.cross_entropy, label_smoothing=0.1), x, labels),
    }


def embeddings(batch: int, scale: int) -> dict[str, Case]:
    length = 40 * scale**2
    tables, weights = torch.randn(batch, 1000, 16), torch.randn(batch, length)
    indices = torch.randint(1000, (batch, length))
    offsets = F.pad(torch.randint(length, (batch, 3)).sort().values, (1, 0))

    def weighted(weights: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
        return F.embedding_bag(indices, tables[0], offsets, mode="sum", per_sample_weights=weights)

    def own_table(table: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
        return F.embedding_bag(indices, table, offsets)

    forward = {
        "embedding_bag, weighted": (weighted, weights, indices, offsets),
        "embedding_bag, batched tables": (own_table, tables, indices, offsets),
    }
    table = tables[0].clone()
    cases = with_gradients(forward) | {
        "embedding, per-sample": per_sample(F.embedding, (1000, 16), indices),
        "embedding, batched tables": (lambda table, i: F.embedding(i, table), tables, indices),
        "embedding_bag, shared table": (
            lambda i, o: torch.embedding_bag(tables[0], i, o)[0],
            indices,
            offsets,
        ),
        "embedding, max_norm": (lambda i: F.embedding(i, table, max_norm=1.0), indices),
    }
    for mode in ("sum", "mean", "max"):
        bag = partial(F.embedding_bag, mode=mode)
        cases[f"embedding_bag {mode}, per-sample"] = per_sample(bag, (1000, 16), indices, offsets)
    return cases


def resampling(batch: int, scale: int) -> dict[str, Case]:
    images = torch.randn(batch, 1, 8, 16 * scale, 16 * scale)
    volumes = torch.randn(batch, 1, 2, 8, 8 * scale, 8 * scale)
    exact = partial(F.interpolate, scale_factor=1.5, mode="nearest-exact")
    lanczos = partial(F.interpolate, size=10, mode="lanczos", antialias=True)
    grid = partial(F.affine_grid, size=[1, 3, *images.shape[-2:]], align_corners=False)
    cases = {
        "nearest-exact 1d": (exact, images.flatten(3)),
        "global pooling 1d": (partial(F.adaptive_avg_pool1d, output_size=1), images.flatten(3)),
        "lanczos": (lanczos, images),
        "affine_grid": (grid, torch.randn(batch, 1, 2, 3)),
        "max_pool2d": (partial(F.max_pool2d, kernel_size=2), images),
    }
    for dims, x in ((2, images), (3, volumes)):
        fractional, pool, unpool = (
            partial(getattr(F, f"{name}{dims}d"), kernel_size=2)
            for name in ("fractional_max_pool", "max_pool", "max_unpool")
        )
        mean = getattr(F, f"adaptive_avg_pool{dims}d")
        cases[f"global pooling {dims}d"] = partial(mean, output_size=1), x
        cases[f"nearest-exact {dims}d"] = exact, x
        cases[f"fractional_max_pool{dims}d"] = partial(fractional, output_size=5), x
        cases[f"max_unpool{dims}d"] = unpool, *pool(x.squeeze(1), return_indices=True)
    return cases


def layers(batch: int, scale: int) -> dict[str, Case]:
    """Makes cases of per-sample gradients. Stock has rules for most, and ours are for speed."""

    def x(*shape: int) -> Tensor:
        return torch.randn(batch, scale, *shape)

    stats = torch.zeros(32), torch.ones(32)
    return {
        "conv1d, 11 taps": per_sample(partial(F.conv1d, stride=2), (64, 40, 11), x(40, 100)),
        "conv1d, pointwise": per_sample(F.conv1d, (96, 48, 1), x(48, 100)),
        "conv1d, depthwise": per_sample(
            partial(F.conv1d, padding=15, groups=32), (32, 1, 31), x(32, 100)
        ),
        "conv1d, long depthwise": per_sample(
            partial(F.conv1d, padding=2, groups=4), (4, 1, 5), x(4, 4096)
        ),
        "conv1d, grouped": per_sample(
            partial(F.conv1d, padding=16, groups=8), (64, 8, 32), x(64, 50)
        ),
        "conv2d, wide": per_sample(partial(F.conv2d, padding=1), (64, 64, 3, 3), x(64, 4, 4)),
        "conv2d, large": per_sample(partial(F.conv2d, padding=1), (16, 16, 3, 3), x(16, 32, 32)),
        "conv2d, float64": per_sample(
            lambda x, w: F.conv2d(x, w.double(), padding=1), (16, 16, 3, 3), x(16, 16, 16).double()
        ),
        "conv2d, tall": per_sample(
            partial(F.conv2d, stride=2, padding=(20, 5)), (32, 1, 41, 11), x(1, 80, 50)
        ),
        "conv2d, 21 by 11": per_sample(
            partial(F.conv2d, stride=(2, 1), padding=(10, 5)), (8, 8, 21, 11), x(8, 20, 16)
        ),
        "conv2d, depthwise": per_sample(
            partial(F.conv2d, padding=3, groups=16), (16, 1, 7, 7), x(16, 14, 14)
        ),
        "conv_transpose2d": per_sample(
            partial(F.conv_transpose2d, stride=2), (32, 16, 4, 4), x(32, 8, 8)
        ),
        "conv_tbc": per_sample(
            partial(F.conv_tbc, bias=stats[0]), (3, 32, 32), x(20, 32).transpose(1, 2)
        ),
        "gelu, transposed": (torch.ops.aten.gelu_backward, x(64, 100), x(100, 64).mT),
        "silu, transposed": (torch.ops.aten.silu_backward, x(64, 100), x(100, 64).mT),
        "layer_norm": per_sample(lambda x, w: F.layer_norm(x * w, (64,), w, w), (64,), x(100, 64)),
        "group_norm": per_sample(lambda x, w: F.group_norm(x * w, 4, w, w), (32,), x(32, 8, 32)),
        "instance_norm": per_sample(
            lambda x, w: F.instance_norm(x * w, weight=w), (32,), x(32, 8, 32)
        ),
        "batch_norm, eval": per_sample(
            lambda x, w: F.batch_norm(x * w, *stats, w), (32,), x(32, 8, 32)
        ),
    }


def cases(batch: int, scale: int) -> dict[str, Case]:
    weight_norm = (
        torch._weight_norm,
        torch.randn(batch, 32, 64 * scale**2),
        torch.randn(batch, 32, 1),
    )
    forward = losses(batch, scale) | resampling(batch, scale) | {"weight_norm": weight_norm}
    return with_gradients(forward) | embeddings(batch, scale) | layers(batch, scale)
