import contextlib

import pytest
import torch
from torch.utils import _pytree as pytree

from batchrules._ops.ctc import logits, triton_kernels
from batchrules._ops.sequence import backends


@pytest.fixture
def triton_checks():
    pytest.importorskip("triton")
    import triton_checks

    return triton_checks


@pytest.fixture
def installed(triton_checks):
    """`with installed(key)` gives that dispatch key the Triton kernels."""

    @contextlib.contextmanager
    def install(key):
        library = backends.register(key, {**triton_kernels(), **logits.KERNELS})
        try:
            yield
        finally:
            library._destroy()

    return install


@contextlib.contextmanager
def nan_in_new_tensors():
    """Deterministic mode fills `empty` with NaN, which shows a read of what was never written."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.fixture
def runner(installed, triton_checks):
    """`runner(device)(f, *args)` is f(*args) on the Triton kernels, from and to CPU tensors."""

    def run_on(device):
        def run(f, *args):
            engine = triton_checks.interpreted if device.type == "cpu" else contextlib.nullcontext
            moved = pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), args)
            with installed(device.type.upper()), engine(), nan_in_new_tensors():
                return pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, f(*moved))

        return run

    return run_on


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("Triton's interpreter cannot stand in for a GPU here")
    return device


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.device)])
def on_triton(request, runner):
    return runner(request.getfixturevalue("gpu") if request.param == "gpu" else torch.device("cpu"))
