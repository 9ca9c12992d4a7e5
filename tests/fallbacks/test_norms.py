import pytest
import torch
import torch.nn.functional as F
from layer_checks import (
    OUTER,
    loop,
    rand,
    randn,
)
from torch.func import functionalize, grad, vmap
from torch.testing import assert_close

import batchrules
from batchrules.testing import assert_vmap_matches_loop

aten = torch.ops.aten


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, w, mean, var: F.batch_norm(x, mean, var, w),
        lambda x, w, *stats: aten._batch_norm_no_update(x, w, None, *stats, 0.1, 1e-5)[0],
        lambda x, w, *s: aten._native_batch_norm_legit_no_training(x, w, None, *s, 0.1, 1e-5)[0],
    ],
)
def test_batch_norm_in_eval_mode_matches_the_loop(norm):
    def frozen(x, weight, stats):
        return norm(x, weight, *stats.detach())

    assert_vmap_matches_loop(frozen, randn(2, 4, 3), randn(4), rand(2, 4))


def train(x, mean, var):
    return F.batch_norm(x, mean, var, training=True)


def train_with_reserve(x, mean, var):
    return aten._batch_norm_with_update(x, None, None, mean, var, 0.1, 1e-5)[0]


def train_functionally(x, mean, var):
    legit = aten._native_batch_norm_legit
    return functionalize(lambda *stats: legit(x, None, None, *stats, True, 0.1, 1e-5)[0])(mean, var)


@pytest.mark.parametrize("fn", [train, train_with_reserve, train_functionally])
@pytest.mark.parametrize("dim", [0, 1])
def test_running_statistics_are_updated_wherever_their_batch_dim_is(fn, dim, no_fallback):
    x, expected = randn(3, 5, 4), rand(2, 3, 4)
    mean, var = (
        each.movedim(0, dim).clone(memory_format=torch.contiguous_format) for each in expected
    )
    with batchrules.disabled():
        y = loop(train, (0, 0, 0))(x, *expected)
    assert_close(vmap(fn, (0, dim, dim))(x, mean, var), y)
    assert_close(torch.stack([mean, var]).movedim(dim + 1, 1), expected)


@pytest.mark.parametrize("size", [0, 3])
def test_examples_never_update_shared_statistics(size):
    mean, var = torch.ones(4), torch.ones(4)
    if size:
        with pytest.raises(RuntimeError, match="track_running_stats"):
            vmap(train, (0, None, None))(torch.randn(size, 5, 4), mean, var)
    else:
        vmap(train, (0, None, None))(torch.randn(size, 5, 4), mean, var)
    assert mean.eq(1).all() and var.eq(1).all()


@pytest.mark.parametrize(
    ("shape", "dim"), [((4, 2, 3), 0), ((4, 2, 3), 1), ((4, 2, 3), 2), ((4, 2), -1), ((4,), 0)]
)
def test_weight_norm_matches_the_loop(shape, dim):
    v = randn(*shape)
    g = torch.norm_except_dim(randn(*shape), 2, dim)
    assert_vmap_matches_loop(lambda v, g: torch._weight_norm(v, g, dim), v, g)


@pytest.mark.parametrize("outer", OUTER[::2])
def test_weight_norm_has_its_formulas_second_derivative(outer):
    def formula(v, g):
        return g * v / v.norm(dim=1, keepdim=True)

    def second(norm, over):
        return outer(over(grad(lambda v, g: norm(v, g).sin().sum()), (0, 0)))(v, g)

    v, g = randn(3, 4, 5), randn(3, 4, 1)
    assert_close(second(torch._weight_norm, vmap), second(formula, loop))


@pytest.mark.parametrize("in_dims", [(0, None, None), (0, 0, 0), (None, 0, None)])
@pytest.mark.parametrize("training", [True, False])
def test_cudnns_batch_norm_is_batched_as_the_native_one(no_fallback, in_dims, training):
    """The CPU has no such kernel, so the rules must serve every call."""
    shapes = (2, 4, 3), (4,), (4,)
    args = [randn(*s) if d is None else randn(3, *s) for s, d in zip(shapes, in_dims, strict=True)]
    options = *([None] * 2 if training else [randn(4), rand(4)]), training, 0.1, 1e-5

    def over(mapping, op):
        return mapping(grad(lambda *xs: op(*xs, *options)[0].sin().sum(), (0, 1, 2)), in_dims)

    assert_close(
        over(vmap, aten.cudnn_batch_norm)(*args), over(loop, aten.native_batch_norm)(*args)
    )


@pytest.mark.parametrize("in_dims", [(0, 0, None), (0, None, None), (0, 0, 0)])
@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 3, 4)])
def test_cudas_rms_norm_backward_matches_autograd(no_fallback, in_dims, shape):
    shapes = (2, 3, 4), (2, 3, 4), shape
    args = [randn(*s) if d is None else randn(5, *s) for s, d in zip(shapes, in_dims, strict=True)]

    def fused(grad_y, x, weight):
        rstd = aten._fused_rms_norm(x, shape, weight, 1e-5)[1]
        return aten._fused_rms_norm_backward(grad_y, x, shape, rstd, weight, [True, True])

    def by_autograd(grad_y, x, weight):
        return torch.func.vjp(lambda x, w: F.rms_norm(x, shape, w, 1e-5), x, weight)[1](grad_y)

    assert_close(vmap(fused, in_dims)(*args), loop(by_autograd, in_dims)(*args))


GPU_NORMS = {
    "rms": lambda x, w: F.rms_norm(x, (4,), w, 1e-5),
    "layer": lambda x, w: F.layer_norm(x, (4,), w, w),
    "group": lambda x, w: F.group_norm(x, 2, w, w),
    "instance": lambda x, w: F.instance_norm(x, weight=w, bias=w),
    "batch": lambda x, w: F.batch_norm(x, None, None, w, w, training=True),
    "frozen batch": lambda x, w: F.batch_norm(x, w.detach(), w.detach().exp(), w, w),
}


@pytest.mark.parametrize("name", GPU_NORMS)
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_gpus_norms_match_the_loop(device, name, channels_last):
    norm, xs, weight = GPU_NORMS[name], randn(3, 2, 4, 4, 4), randn(4)
    xs = xs.movedim(-1, 2) if channels_last else xs
    loss = lambda weight, x: norm(x, weight).sin().sum()
    with batchrules.disabled():
        expected = loop(norm, (0, None))(xs, weight), loop(grad(loss), (None, 0))(weight, xs)
    xs, weight = xs.to(device, torch.float32), weight.to(device, torch.float32)
    with batchrules.audit(strict=True):
        got = vmap(norm, (0, None))(xs, weight), vmap(grad(loss), (None, 0))(weight, xs)
        with torch.no_grad():  # which selects the fused backward kernels
            got += (batchrules.per_sample_grad(loss)(weight, xs.contiguous()),)
    tolerance = {"atol": 1e-3, "rtol": 1e-3, "check_dtype": False, "check_device": False}
    assert_close(got, (*expected, expected[1]), **tolerance)
