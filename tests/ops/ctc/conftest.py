import pytest

from batchrules._ops.ctc import torch_ops
from batchrules._ops.sequence import backends


@pytest.fixture(autouse=True)
def never_loop(no_fallback):
    pass


@pytest.fixture
def native_route():
    """Gives the CPU the kernels of other devices."""
    library = backends.register("CPU", torch_ops.KERNELS)
    yield
    library._destroy()


@pytest.fixture(params=["cpu kernel", "native route"])
def either_route(request):
    if request.param == "native route":
        request.getfixturevalue("native_route")
