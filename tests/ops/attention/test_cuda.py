import itertools

import pytest
import torch
from attention_reference import gradients, plain, qkv, rnd, sdpa
from torch.func import hessian, vjp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from batchrules._ops.attention.cuda import _fold_bias
from batchrules.fallbacks import Batched

pytestmark = pytest.mark.usefixtures("no_fallback")
aten = torch.ops.aten

DEVICE_OPS = {
    "flash": lambda q, k, v, bias: aten._scaled_dot_product_flash_attention(q, k, v),
    "efficient": lambda *xs: aten._scaled_dot_product_efficient_attention(*xs, True),
    "cudnn": lambda *xs: aten._scaled_dot_product_cudnn_attention(*xs, True),
}


@pytest.mark.parametrize("kernel", DEVICE_OPS)
@pytest.mark.parametrize("bias_kind", ["batched", "shared", "none"])
def test_device_kernels_fold_to_the_right_shapes_on_meta_tensors(kernel, bias_kind):
    q, k, v = (torch.empty(3, 2, 4, n, 8, device="meta") for n in (6, 10, 10))
    bias = torch.empty(3, 2, 1, 6, 10, device="meta").expand(3, 2, 4, 6, 10)
    f = gradients(lambda *xs: DEVICE_OPS[kernel](*xs)[0])
    bias, dim = {"batched": (bias, 0), "shared": (bias[0], None), "none": (None, None)}[bias_kind]
    results = vmap(f, (0, None, 0, dim))(q, k[0], v, bias)
    assert [x.shape for x in results] == [q.shape, k.shape, v.shape]


def test_a_folded_bias_keeps_its_values_and_has_aligned_rows():
    bias = rnd(3, 1, 1, 1, 5).expand(3, 1, 4, 6, 5)
    folded = _fold_bias(Batched(bias, 0, 3), items=2)
    assert_close(folded, bias.repeat_interleave(2, 0).squeeze(1))
    assert folded.stride() == (16, 0, 0, 1)


def test_backward_with_dropout_is_not_folded_unless_forward_was():
    q = torch.empty(2, 4, 6, 8, device="meta")
    f = lambda q: aten._scaled_dot_product_efficient_attention(q, q, q, None, True, 0.5)[0]
    with pytest.raises(RuntimeError, match=r"fallback|random"):
        vmap(vjp(f, q)[1], randomness="same")(q.expand(3, *q.shape))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("backend", "mask_dim"),
    [
        (SDPBackend.FLASH_ATTENTION, "no mask"),
        *itertools.product(
            [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION], ["no mask", 0, None]
        ),
    ],
)
def test_cuda_kernels_match_the_definition(backend, mask_dim):
    args = list(torch.randn(3, 3, 2, 4, 70, 64, device="cuda", dtype=torch.float16))
    masks = torch.rand(3, 2, 1, 70, 70, device="cuda") < 0.8
    mask = {"no mask": None, 0: masks, None: masks[0]}[mask_dim]
    in_dims = 0, 0, 0, 0 if mask_dim == 0 else None
    with sdpa_kernel(backend):
        try:
            sdpa(*(x[0] for x in args), None if mask is None else masks[0])
        except RuntimeError:
            pytest.skip("this GPU lacks the kernel")
        inner = vmap(gradients(sdpa), in_dims)(*args, mask)
        outer = gradients(vmap(sdpa, in_dims))(*args, mask)
    expected = gradients(plain)(*(x.double() for x in args), mask)
    assert_close([inner, outer], [expected] * 2, atol=0.02, rtol=0.02, check_dtype=False)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_has_forward_mode_and_second_order():
    args = [x.cuda() for x in qkv(1, 2, dtype=torch.float32)]
    assert_close(*(hessian(lambda *xs, f=f: f(*xs).sin().sum())(*args) for f in (sdpa, plain)))
