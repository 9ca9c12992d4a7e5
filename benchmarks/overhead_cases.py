"""Cases for rules.py in which a rule could cost more than the op: small calls, sparse ones,
and gradients that are not wanted.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from layer_cases import Case, per_sample
from torch import Tensor, nn
from torch.func import grad


def sparse(batch: int) -> dict[str, Case]:
    big, rows = torch.randn(batch, 512, 64), torch.randint(512, (batch, 1))
    row, value, places, ones = (
        torch.tensor([1]),
        torch.tensor(0.0),
        torch.tensor([1, 2]),
        torch.ones(2),
    )
    table, mask = torch.randn(1000, 32), torch.zeros(512, 64, dtype=torch.bool)
    mask[1, :2] = True
    return {
        "index_fill_, one row": (lambda x: x.index_fill_(0, row, value), big),
        "index_fill_, own row": (lambda x, own: x.index_fill_(0, own, value), big, rows),
        "put_, strided": (lambda x: x.t().put_(places, ones), big),
        "take, strided": (lambda x: x.t().take(places), big),
        "embedding, by frequency": (
            partial(F.embedding, weight=table, scale_grad_by_freq=True),
            torch.randint(1000, (batch, 200)),
        ),
        "index_add_, own row": (
            lambda x, own: x.index_add_(0, own, ones[0].expand(1, 64)),
            big,
            rows,
        ),
        "index_copy_, own row": (
            lambda x, own: x.index_copy_(0, own, table.view(-1, 64)[:1]),
            big,
            rows,
        ),
        "index_reduce_, own row": (
            lambda x, own: x.index_reduce_(0, own, ones[0].expand(1, 64), "amax"),
            big,
            rows,
        ),
        "index_put_, own row": (lambda x, own: x.index_put_((own,), value), big, rows),
        "index, own row": (lambda x, own: x[own], big, rows),
        "index_select, own row": (lambda x, own: x.index_select(0, own), big, rows),
        "index_select, own column": (lambda x, own: x.index_select(1, own), big, rows % 64),
        "scatter_, one place": (lambda x, own: x.scatter_(0, own[None], 1.0), big, rows),
        "put_, own place": (lambda x, own: x.put_(own, ones[:1]), big, rows),
        "take, own place": (torch.take, big, rows),
        "masked_select, two places": (lambda x: x.masked_select(mask), big),
        "masked_scatter_, two places": (lambda x: x.masked_scatter_(mask, ones), big),
        "masked_fill_, two places": (lambda x, v: x.masked_fill_(mask, v), big, big[:, 0, 0] + 1),
        "fill_diagonal_, wide": (lambda x: x.fill_diagonal_(1), big),
        "fill_diagonal_, wrapped": (lambda x: x.fill_diagonal_(1, wrap=True), big),
        "tril_, one corner": (lambda x: x.tril_(62), big),
        "embedding, own row": (F.embedding, rows, big),
        "embedding, own row, padded": (partial(F.embedding, padding_idx=0), rows, big),
        "embedding, own row, max_norm": (partial(F.embedding, max_norm=1.0), rows, big),
        "embedding_bag, own row": (lambda own, x: F.embedding_bag(own[None], x), rows, big),
        "nonzero_static, first place": (partial(torch.nonzero_static, size=1), big),
        "bincount, long examples": (torch.bincount, torch.randint(64, (min(batch, 4), 1 << 17))),
        "isin, one element": (torch.isin, big[:, 0, :1], big),
        "searchsorted, one number": (
            lambda x: torch.searchsorted(x, 0.5),
            big.flatten(1).abs().cumsum(1),
        ),
        "select_scatter, one row": (lambda x: x.select_scatter(x[0], 0, 1), big),
        "conv2d, one tall filter": per_sample(
            F.conv2d, (1, 1, 17, 1), torch.randn(min(batch, 8), 1, 1, 128, 128)
        ),
    }


def unwanted(batch: int) -> dict[str, Case]:
    """Each case takes one argument's gradient. A rule must not compute the others."""
    x, gain, kernel = torch.randn(batch, 4, 16, 64), torch.randn(16), torch.randn(16, 16, 3)
    rows, square = x[:, 0], torch.randn(64, 64)
    labels, starts = torch.randint(64, (batch, 64)), torch.tensor([0, 9])
    bag = lambda table, weights, labels: F.embedding_bag(
        labels, table, starts, mode="sum", per_sample_weights=weights
    )
    recur = lambda x, w: torch.lstm(x, [x[:1] * 0] * 2, [w, w], False, 1, 0.0, False, False, False)[
        0
    ]
    # Each row is a function, its arguments, and which of them are batched.
    layers = {
        "conv1d": (F.conv1d, (x, kernel, gain), "100"),
        "conv1d, batched weight": (F.conv1d, (x, torch.randn(batch, 16, 16, 3)), "11"),
        "conv_tbc": (torch.conv_tbc, (x, torch.randn(3, 64, 16), gain), "100"),
        "layer_norm": (lambda x, *rest: F.layer_norm(x, (64,), *rest), (x, *square[:2]), "100"),
        "group_norm": (lambda x, *rest: F.group_norm(x, 4, *rest), (x, gain, gain), "100"),
        "batch_norm": (
            lambda x, *rest: F.batch_norm(x, None, None, *rest, True),
            (x, gain, gain),
            "100",
        ),
        "weight_norm": (torch._weight_norm, (rows, gain[:, None]), "10"),
        "linear": (F.linear, (x, square, square[0]), "100"),
        "bilinear": (F.bilinear, (rows, rows, torch.randn(4, 64, 64)), "110"),
        "prelu": (F.prelu, (x, gain), "10"),
        "attention": (F.scaled_dot_product_attention, (x[:, None],) * 3, "111"),
        "lstm": (recur, (x, torch.randn(256, 64) / 8), "10"),
        "embedding_bag": (bag, (square, rows[:, 0], labels), "011"),
        "grid_sample": (
            partial(F.grid_sample, align_corners=False),
            (x[:, None], rows.view(-1, 1, 16, 32, 2)),
            "11",
        ),
        "cdist": (partial(torch.cdist, p=1), (rows, square), "10"),
        "masked_scatter": (
            lambda x, source: x.masked_scatter(square[:16] > 0, source),
            (rows, rows),
            "11",
        ),
    }
    return {
        f"{name}, grad of argument {i}": _one_gradient(fn, args, batched, i)
        for name, (fn, args, batched) in layers.items()
        for i, arg in enumerate(args)
        if arg.is_floating_point()
    }


def _one_gradient(
    fn: Callable[..., Tensor], args: tuple[Tensor, ...], batched: str, i: int
) -> Case:
    gradient = grad(lambda *args: fn(*args).square().sum(), i)

    def run(*own: Tensor) -> Tensor:
        given = iter(own)
        return gradient(
            *(next(given) if flag == "1" else x for x, flag in zip(args, batched, strict=True))
        )

    return run, *(x for x, flag in zip(args, batched, strict=True) if flag == "1")


def small(batch: int) -> dict[str, Case]:
    images, flag = torch.randn(min(batch, 4), 1, 8, 8, 8), torch.tensor(True)
    labels, table = torch.randint(8, (len(images), 8)), torch.randn(8, 4)
    matrices, causal = images[:, 0, 0], torch.ones(8, 8).tril().bool()
    gain = torch.ones(8, requires_grad=True)
    attend = lambda x: F.scaled_dot_product_attention(x, x, x)
    return {
        "max_pool2d, small": (nn.MaxPool2d(2), images),
        "conv2d, small": per_sample(F.conv2d, (4, 8, 3, 3), images),
        "conv2d, small forward": (partial(F.conv2d, weight=torch.randn(4, 8, 3, 3)), images),
        "global pooling, small": (nn.AdaptiveAvgPool2d(1), images),
        "embedding, small": (partial(F.embedding, weight=table), labels),
        "cross_entropy, small": (grad(F.cross_entropy), matrices, labels),
        "attention, small": (attend, matrices),
        "attention, small and fused": (attend, images),
        "attention, small and recorded": (lambda x: attend(x * gain), images),
        "attention, small and masked": (
            lambda x: F.scaled_dot_product_attention(x, x, x, causal),
            matrices,
        ),
        "attention, small and strided": (lambda x: attend(x.mT), images),
        "smoothed cross_entropy, small": (
            partial(F.cross_entropy, label_smoothing=0.1),
            matrices,
            labels,
        ),
        "einsum, small": (lambda x: torch.einsum("ij,jk->ik", x, x), matrices),
        "einsum, small chain": (lambda x: torch.einsum("ij,jk,kl->il", x, x, table), matrices),
        "layer_norm, small": (partial(F.layer_norm, normalized_shape=(8,)), images),
        "group_norm, small": (partial(F.group_norm, num_groups=2), images),
        "instance_norm, small": (F.instance_norm, images),
        "assigning a shared tensor's data": (lambda x: setattr(table, "data", table) or x, images),
        "bool of a shared tensor": (lambda x: [bool(flag) for _ in range(200)] and x, images),
    }


def cases(batch: int, scale: int) -> dict[str, Case]:
    """Each case has the one size at which it shows a cost."""
    return sparse(batch) | unwanted(batch) | small(batch) if scale == 1 else {}
