import pytest
import torch
from simulated_device import SIMULATED

from batchrules.testing import assert_vmap_matches_loop

F64 = torch.float64


def test_linspace_steps_in_the_precision_of_its_dtype():
    linspace = lambda *ends: torch.linspace(*ends, 7, dtype=F64)
    assert_vmap_matches_loop(linspace, torch.randn((), dtype=F64), torch.tensor(50))


def test_logspace_steps_in_the_precision_of_its_dtype():
    logspace = lambda end: torch.logspace(-1, end, 7, 3.0, dtype=F64)
    assert_vmap_matches_loop(logspace, torch.randn((), dtype=F64))


@pytest.mark.parametrize("space", [torch.linspace, torch.logspace])
@pytest.mark.parametrize("dtype", [None, torch.int64, torch.complex64])
@pytest.mark.parametrize("steps", [0, 1, 7, 50])
def test_a_range_has_the_loops_dtype_and_rounds_its_ends_for_integers(space, dtype, steps):
    starts, ends = torch.tensor([[0.7, 3.3, 1.9], [2.2, 0.4, 1.9]], dtype=F64)
    f = lambda start, end: space(start, end, steps, dtype=dtype)
    expected = torch.stack([f(*pair) for pair in zip(starts, ends, strict=True)])
    torch.testing.assert_close(torch.vmap(f)(starts, ends), expected)


def test_ends_on_a_device_give_a_range_on_the_cpu_as_in_a_loop():
    ends = torch.tensor([1.0, 3.0], dtype=torch.float64)
    got = torch.vmap(lambda end: torch.linspace(0, end, 3, dtype=end.dtype))(ends.to(SIMULATED))
    torch.testing.assert_close(got, ends[:, None] * torch.tensor([0, 0.5, 1]))
