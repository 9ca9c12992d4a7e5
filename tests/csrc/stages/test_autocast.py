from functools import partial

import pytest
import torch
import torch.nn.functional as F
from layer_checks import assert_matches_stock, gradient, itself, loop
from torch._subclasses import FakeTensorMode
from torch.func import functionalize, vmap
from torch.testing import assert_close

import batchrules

LABELS = torch.tensor([0, 2, 1])
UNDER_AUTOCAST = {
    "linear": (F.linear, (3, 4), (5, 4), (5,)),
    "conv1d": (F.conv1d, (1, 2, 6), (3, 2, 2), (3,)),
    "outer product": (torch.bmm, (2, 3, 1), (2, 1, 4)),
    "einsum": (partial(torch.einsum, "ij,jk"), (3, 2), (2, 4)),
    "mv": (torch.mv, (3, 4), (4,)),
    "dot": (torch.dot, (4,), (4,)),
    "inner of vectors": (torch.inner, (4,), (1, 4)),
    "inner of matrices": (torch.inner, (4,), (3, 4)),
    "tensordot of all dims": (torch.tensordot, (3, 4), (3, 4)),
    "tensordot of one": (partial(torch.tensordot, dims=1), (3, 4), (4,)),
    "addmv": (torch.addmv, (3,), (3, 4), (4,)),
    "addbmm_": (lambda x, *ab: x.clone().addbmm_(*ab), (3, 5), (2, 3, 4), (2, 4, 5)),
    "cross_entropy": (lambda x: F.cross_entropy(x, LABELS), (3, 4)),
    "smoothed": (lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1), (3, 4)),
    "nll_loss": (lambda x: F.nll_loss(x, LABELS), (3, 4)),
    "kl_div": (partial(F.kl_div, reduction="sum", log_target=True), (3, 4), (3, 4)),
    "triplet": (F.triplet_margin_loss, (3, 4), (3, 4), (3, 4)),
    "quantile": (lambda x: x.quantile(0.3), (6,)),
    "rfft": (torch.fft.rfft, (8,)),
    "global pooling": (lambda x: F.adaptive_avg_pool3d(x, 1), (1, 2, 3, 3, 3)),
}


@pytest.mark.parametrize("name", UNDER_AUTOCAST)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_the_loops_dtype_and_precision(name, dtype):
    fn, *shapes = UNDER_AUTOCAST[name]
    args = [torch.rand(2, *shape, dtype=dtype) for shape in shapes]
    with torch.autocast("cpu"):
        assert_matches_stock(itself, fn, (0,) * len(args), *args)


@pytest.mark.parametrize("outer", [functionalize, lambda f: gradient(lambda x: f(x).float())])
def test_no_cast_of_a_weight_outlives_its_transform(outer):
    layer, xs = torch.nn.Linear(4, 5), torch.rand(2, 3, 4)
    with torch.autocast("cpu"):
        outer(vmap(layer))(xs)
        loop(layer, (0,))(xs).sum().backward()
        assert torch.is_autocast_cache_enabled()
    assert_close(layer.bias.grad, torch.full((5,), 6.0))


def shared_weight(x):
    return torch.full((4,), 1.1, device=x.device)


# With the first argument in half precision and the others in float32.
UNDER_CUDAS_AUTOCAST = {
    "softmax": (lambda x: x.softmax(-1), (3, 4)),
    "log_softmax": (lambda x: x.log_softmax(-1), (3, 4)),
    "group_norm": (lambda x: F.group_norm(x, 2, shared_weight(x)), (2, 4, 3)),
    "layer_norm": (lambda x: F.layer_norm(x, (4,), shared_weight(x)), (3, 4)),
    "cosine_similarity": (lambda x: F.cosine_similarity(x, x.flip(0)), (3, 4)),
    "norm": (lambda x: x.norm(dim=0), (3, 4)),
    "matrix_norm": (torch.linalg.matrix_norm, (3, 4)),
    "prod": (torch.prod, (4,)),
    "cumsum": (lambda x: x.cumsum(0), (4,)),
    "logsumexp": (lambda x: x.logsumexp(0), (4,)),
    "sum": (torch.sum, (4,)),
    "exp": (torch.exp, (4,)),
    "pow": (torch.pow, (4,), ()),
    "interpolate": (partial(F.interpolate, scale_factor=2, mode="linear"), (1, 2, 3)),
    "einsum": (partial(torch.einsum, "ij,ij->ij"), (3, 2), (3, 2)),
    "multi_dot": (lambda *xs: torch.linalg.multi_dot(xs), (2, 3), (3, 4), (4, 2)),
    "addr": (torch.addr, (3, 4), (3,), (4,)),
    "tensordot": (partial(torch.tensordot, dims=1), (3, 4), (4, 2)),
    "bilinear": (F.bilinear, (2, 3), (2, 4), (5, 3, 4)),
    "addcmul": (torch.addcmul, (4,), (4,), (4,)),
}


def mixed_arguments(shapes, device, examples=(2,)):
    first, *others = (torch.rand((*examples, *shape), device=device) + 0.5 for shape in shapes)
    return first.half(), *others


@pytest.mark.parametrize("name", UNDER_CUDAS_AUTOCAST)
def test_cudas_autocast_gives_the_loops_dtype_on_fake_tensors(name):
    fn, *shapes = UNDER_CUDAS_AUTOCAST[name]
    torch.set_autocast_enabled("cuda", True)  # torch.autocast would ask for a GPU
    try:
        with FakeTensorMode():
            got = vmap(fn)(*mixed_arguments(shapes, "cuda"))
            expected = fn(*mixed_arguments(shapes, "cuda", examples=()))
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert (got.dtype, got.shape[1:]) == (expected.dtype, expected.shape)


@pytest.mark.parametrize("name", UNDER_CUDAS_AUTOCAST)
def test_a_gpus_autocast_gives_the_loops_dtype_and_precision(device, name):
    fn, *shapes = UNDER_CUDAS_AUTOCAST[name]
    if name == "bilinear":
        pytest.importorskip("opt_einsum")
    args, in_dims = mixed_arguments(shapes, device), (0,) * len(shapes)
    with torch.autocast(device.type, torch.float16):
        with batchrules.disabled():
            try:
                expected = loop(fn, in_dims)(*args)
            except RuntimeError:
                if device.type == "cuda":
                    raise
                pytest.skip("only CUDA's autocast mixes these dtypes")
        # A product that is computed in half precision may be widened afterwards.
        tolerance = (
            1e-2 if expected.dtype == torch.half or name in ("tensordot", "bilinear") else 1e-4
        )
        assert_close(vmap(fn)(*args), expected, atol=tolerance, rtol=tolerance)
