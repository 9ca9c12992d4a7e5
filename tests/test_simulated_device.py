"""The simulated device itself, which the budgets of other tests rely on."""

import copy

import pytest
import torch
from simulated_device import SIMULATED, DeviceAssert, recorded, to_cpu
from torch.testing import assert_close


def test_a_module_gets_the_cpus_gradients():
    layer, x = torch.nn.Linear(3, 4), torch.randn(2, 3)
    moved = copy.deepcopy(layer).to(SIMULATED)
    layer(x).sin().sum().backward()
    moved(x.to(SIMULATED)).sin().sum().backward()
    assert moved.weight.grad.device == SIMULATED
    assert_close(to_cpu(moved.weight.grad), layer.weight.grad)


def test_it_records_launches_and_copies_but_not_views():
    with recorded() as work:
        x = torch.tensor([1.0, 2.0], device=SIMULATED)
        y = (x * x)[None].t()
        assert (y.sum().item(), y.tolist()) == (5, [[1], [4]])
    assert work.launches == ["aten::mul", "aten::sum"]
    assert (len(work.to_host), len(work.to_device)) == (2, 1)


def test_views_share_memory_and_follow_changes_of_shape():
    x = torch.arange(4, device=SIMULATED)
    view = x[1:].unsqueeze_(0).zero_()
    assert view.shape == (1, 3)
    assert x.tolist() == [0] * 4
    assert torch._C._is_alias_of(x, view) and not torch._C._is_alias_of(x, x + 1)


def test_it_refuses_tensors_on_two_devices():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=SIMULATED) + torch.ones(2)


def test_a_bad_index_is_fatal():
    with pytest.raises(DeviceAssert):
        torch.ones(2, device=SIMULATED)[torch.tensor([2])]


def test_it_draws_from_a_generator_of_its_own():
    before = torch.get_rng_state()
    first, second = (torch.rand(4, device=SIMULATED).tolist() for _ in range(2))
    assert first != second
    assert torch.equal(torch.get_rng_state(), before)


def test_it_does_not_become_the_accelerator():
    accelerator = torch.accelerator.current_accelerator()
    assert accelerator is None or accelerator.type != SIMULATED.type
