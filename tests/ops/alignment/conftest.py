import pytest

from batchrules._ops.alignment import torch_ops
from batchrules._ops.sequence import backends


@pytest.fixture(autouse=True)
def never_loop(no_fallback):
    pass


@pytest.fixture
def torch_route():
    """Gives the CPU the kernel of other devices."""
    library = backends.register("CPU", torch_ops.KERNELS)
    yield
    library._destroy()


@pytest.fixture(params=["cpu kernel", "torch ops"])
def either_route(request):
    if request.param == "torch ops":
        request.getfixturevalue("torch_route")
