import pytest
import torch
from hypothesis import settings

import batchrules

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--device", help="where the tests that take `device` run; cuda by default")


def pytest_itemcollected(item):
    if "device" in item.fixturenames:
        item.add_marker("device")


@pytest.fixture
def device(request):
    """The GPU, or the device that `--device` names in its place."""
    named = request.config.getoption("--device")
    if named is None and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device(named or "cuda")


@pytest.fixture(autouse=True)
def seeded_with_rules_on():
    torch.manual_seed(0)
    yield
    batchrules.enable()


@pytest.fixture
def no_fallback():
    """Makes vmap raise where it would loop over the batch."""
    torch._C._functorch._set_vmap_fallback_enabled(False)
    yield
    torch._C._functorch._set_vmap_fallback_enabled(True)
