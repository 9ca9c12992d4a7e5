import torch

from batchrules.testing import assert_vmap_matches_loop

F64 = torch.float64


def test_linspace_steps_in_the_precision_of_its_dtype():
    linspace = lambda *ends: torch.linspace(*ends, 7, dtype=F64)
    assert_vmap_matches_loop(linspace, torch.randn((), dtype=F64), torch.tensor(50))


def test_logspace_steps_in_the_precision_of_its_dtype():
    logspace = lambda end: torch.logspace(-1, end, 7, 3.0, dtype=F64)
    assert_vmap_matches_loop(logspace, torch.randn((), dtype=F64))
