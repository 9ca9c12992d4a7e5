from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jvp, vjp, vmap

import batchrules

ACTIVATIONS = [F.gelu, partial(F.gelu, approximate="tanh"), F.silu]


def transposed_loss(activation):
    return lambda x: activation(x.mT).contiguous().sin().sum()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(3, 2, 5), (3, 40, 64)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_transposed_input_gives_the_loops_values_and_layout(activation, shape, dtype):
    backward = lambda x, g: vjp(activation, x.mT)[1](g.mT.contiguous())[0]
    xs, gs = torch.randn(2, *shape, dtype=dtype)
    with batchrules.disabled(), torch.no_grad():
        expected = [backward(x, g) for x, g in zip(xs, gs, strict=True)]
    with torch.no_grad():
        result = vmap(backward)(xs, gs)
    torch.testing.assert_close(result, torch.stack(expected))
    assert result[0].stride() == expected[0].stride()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_copy_of_the_input_keeps_its_derivatives(activation):
    gradients, xs = vmap(grad(transposed_loss(activation))), torch.randn(3, 40, 64).double()
    second = lambda: (grad(lambda x: gradients(x).square().sum())(xs), jvp(gradients, (xs,), (xs,)))
    with batchrules.disabled():
        expected = second()
    torch.testing.assert_close(second(), expected)
