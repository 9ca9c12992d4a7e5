import pytest
import torch
import torch.nn.functional as F
from layer_checks import assert_matches_stock, itself, rand, randn
from simulated_device import KERNELS, to_simulated


@pytest.mark.parametrize("in_dims", [(0, None, None), (0, 0, 0)])
def test_group_norm_takes_channels_last_input(in_dims):
    x = randn(3, 2, 5, 5, 4).movedim(-1, 2)
    affine = (randn(4) if dim is None else randn(3, 4) for dim in in_dims[1:])
    norm = lambda x, weight, bias: F.group_norm(x, 2, weight, bias)
    assert_matches_stock(itself, norm, in_dims, x, *affine)


def test_group_norm_takes_every_other_example_of_a_batch():
    x, weight = randn(6, 1, 4)[::2], randn(4)
    loss = lambda x: F.group_norm(x, 2, weight).sin().sum()
    for fn in (loss, torch.func.grad(loss)):
        torch.testing.assert_close(torch.vmap(fn)(x), torch.stack([fn(each) for each in x]))


def test_batch_norm_off_the_cpu_is_given_contiguous_input(monkeypatch):
    """Before it calls cuDNN, torch asks a channels-last input a question that vmap refuses."""
    op, seen = torch.ops.aten.native_batch_norm.default, []
    monkeypatch.setitem(KERNELS, op, lambda x, *rest: seen.append(x) or op(x, *rest))
    x, mean, var = randn(3, 2, 5, 5, 4).movedim(-1, 2), randn(4), rand(4)
    norm = torch.vmap(F.batch_norm, (0, None, None))
    torch.testing.assert_close(norm(*to_simulated((x, mean, var))).cpu(), norm(x, mean, var))
    assert [x.is_contiguous() for x in seen] == [True]
