"""What the Triton backend asks of a GPU and of the compiler. No kernel runs here."""

import os
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from ctc_reference import ragged_batch
from simulated_device import recorded, to_simulated
from torch.func import grad, jvp, vmap

import batchrules

GRADIENT = ["advance", "retreat", "collect", "reduce", "differentiate"]


def per_sample(*batch):
    return vmap(grad(F.ctc_loss), (1, 0, 0, 0))(*batch)


def forward_mode(x, *rest):
    return jvp(lambda x: F.ctc_loss(x, *rest), (x,), (x,))


def hessian_times_vector(x, *rest):
    return jvp(grad(lambda x: F.ctc_loss(x, *rest)), (x,), (x,))


def from_logits(*batch):
    return vmap(grad(batchrules.CTCLoss(fused_log_softmax=True)), (1, 0, 0, 0))(*batch)


def concatenated(x, targets, *lengths):
    return grad(F.ctc_loss)(x, targets.flatten(), *lengths)


@pytest.mark.parametrize(
    ("f", "kernels", "torch_launches"),
    [
        (batchrules.ctc_loss, ["advance", "retreat", "reduce"], 0),
        (per_sample, GRADIENT, 1),
        (concatenated, GRADIENT, 1),
        (from_logits, GRADIENT, 3),
        (forward_mode, [*GRADIENT, "reduce"], 1),
        (
            hessian_times_vector,
            [*GRADIENT, "reduce", "differentiate", *GRADIENT[:3], "differentiate"],
            4,
        ),
    ],
)
@pytest.mark.parametrize("shape", [(2, 5, 2, 3), (7, 900, 400, 50)])
def test_launches_are_few_and_the_host_reads_nothing(
    installed, triton_checks, shape, f, kernels, torch_launches
):
    batch = to_simulated(ragged_batch(*shape, dtype=torch.float32))
    with installed("Lazy"), triton_checks.skipped() as launched, recorded() as work:
        f(*batch)
    assert launched == kernels
    assert len([name for name in work.launches if "_same_" not in name]) <= torch_launches
    assert work.to_host == work.to_device == []


def test_the_switch_for_named_errors_costs_one_copy(installed, triton_checks, monkeypatch):
    monkeypatch.setenv("BATCHRULES_CTC_CHECK", "1")
    batch = to_simulated(ragged_batch(2, 5, 2, 3))
    with installed("Lazy"), triton_checks.skipped(), recorded() as work:
        hessian_times_vector(*batch)
    assert len(work.to_host) == 1


def test_an_op_refuses_tensors_on_two_devices(installed):
    x, *rest = ragged_batch(2, 5, 2, 3)
    with installed("Lazy"), pytest.raises(RuntimeError, match="is on cpu, but log_probs is on"):
        torch.ops.batchrules.ctc_loss(to_simulated(x), *rest, 0, 0, False, False, 0)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_any_shape_takes_one_of_a_few_variants_and_none_spills(
    installed, triton_checks, tmp_path, capability
):
    shapes = [(1, 1, 0, 2), (16, 32, 16, 16), (3, 99, 33, 7), (2, 300, 130, 200), (1, 999, 600, 5)]
    with installed("CPU"), triton_checks.compiled_for(capability) as kernels:
        for dtype in (torch.float32, torch.float64):
            for shape in shapes:
                x, *rest = ragged_batch(*shape, dtype=dtype)
                unaligned = F.pad(x, (1, 0))[..., 1:]
                for f in (batchrules.ctc_loss, per_sample, concatenated, hessian_times_vector):
                    f(x, *rest)
                    f(unaligned, *rest)
    assert len(kernels) == 26
    usage = [(kernel.name, triton_checks.resources(kernel, tmp_path)) for kernel in kernels]
    assert [(name, used) for name, used in usage if used["STACK"] or used["LOCAL"]] == []
    for kernel in kernels:
        assert not re.search(r"\b(atom|red)\.", kernel.asm["ptx"])
        if kernel.name in ("advance", "retreat"):
            # A cell is read and overwritten by one thread, if each position stays with its thread.
            assert len(re.findall(r"^#blocked", kernel.asm["ttgir"], re.MULTILINE)) == 1


@pytest.mark.parametrize("opted_in", [False, True])
def test_triton_is_imported_and_serves_cuda_only_on_request(triton_checks, opted_in):
    code = f"""
import sys, torch, batchrules
batchrules.ctc_loss(torch.zeros(3, 2), torch.tensor([1]), [3], [1])
assert ("triton" in sys.modules) == {opted_in}
assert torch.ops.batchrules.ctc_loss.default.has_kernel_for_dispatch_key("CUDA") == {opted_in}
"""
    environment = os.environ | {"BATCHRULES_CTC_TRITON": str(int(opted_in))}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0


def test_the_request_fails_clearly_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ImportError, match="BATCHRULES_CTC_TRITON=1 needs Triton"):
        batchrules._ops.ctc.triton_kernels()
