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


def test_ends_on_a_device_give_a_range_on_the_cpu_as_in_a_loop():
    ends = torch.tensor([1.0, 3.0], dtype=torch.float64)
    got = torch.vmap(lambda end: torch.linspace(0, end, 3, dtype=end.dtype))(ends.to(SIMULATED))
    torch.testing.assert_close(got, ends[:, None] * torch.tensor([0, 0.5, 1]))
