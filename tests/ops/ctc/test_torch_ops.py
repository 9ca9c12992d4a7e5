"""The route of other devices. Most tests in this folder also run it on the CPU."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from ctc_reference import close, ours, ragged_batch, randn, stock
from simulated_device import recorded, to_cpu, to_simulated
from torch.func import grad, jvp, vmap

import batchrules

per_sample = vmap(grad(lambda *a: F.ctc_loss(*a, reduction="sum")), (1, 0, 0, 0), out_dims=1)


def test_a_ragged_batch_is_one_call_of_the_native_kernel(native_route):
    batch = ragged_batch(7, 20, 6, 9)
    with torch.profiler.profile() as profile:
        got = per_sample(*batch)
    native = [event.name for event in profile.events() if event.name.startswith("aten::_ctc")]
    assert native == ["aten::_ctc_loss"]
    close(got, stock(*batch)[1])


def test_an_environment_variable_selects_it_on_the_cpu():
    code = """
import torch, batchrules
with torch.profiler.profile() as profile:
    batchrules.ctc_loss(torch.zeros(3, 2), torch.tensor([1]), [3], [1])
assert "aten::_ctc_loss" in [event.name for event in profile.events()]
"""
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"BATCHRULES_CTC_NATIVE": "1"}
    )
    assert done.returncode == 0


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("classes", [4, 50])
@pytest.mark.parametrize("frames", [10, 40])
def test_a_gradient_waits_for_the_device_once_and_takes_few_launches(classes, frames):
    batch = ragged_batch(7, frames, 4, classes)
    moved = to_simulated(batch)
    with recorded() as work:
        got = per_sample(*moved)
    assert len(work.to_host) == 1
    assert len(work.launches) <= 100
    close(got.cpu(), stock(*batch)[1])


def test_logits_and_a_second_order_wait_for_the_device_at_most_twice():
    x, *rest = ragged_batch(7, 10, 4, 50)
    loss = batchrules.CTCLoss(fused_log_softmax=True)
    f = lambda x, *rest: jvp(grad(lambda x: loss(x, *rest)), (x,), (x,))
    moved = to_simulated((x, *rest))
    with recorded() as work:
        got = f(*moved)
    assert (len(work.to_host), work.to_device) == (2, [])
    close(to_cpu(got), f(x, *rest))


def test_it_runs_in_deterministic_mode(deterministic):
    batch = ragged_batch(7, 20, 6, 9)
    close(to_cpu(list(ours(*to_simulated(batch)))), list(ours(*batch)))


@pytest.mark.parametrize("concatenated", [False, True])
@pytest.mark.parametrize("bad", [-100, 1000])
@pytest.mark.parametrize("position", [1, 2, 3])
def test_an_op_that_checks_no_values_keeps_its_indices_in_bounds(position, bad, concatenated):
    log_probs, targets = randn(6, 2, 30), torch.tensor([[1, 2], [3, 4]])
    batch = [log_probs, targets.flatten() if concatenated else targets]
    batch = to_simulated([*batch, torch.tensor([6, 5]), torch.tensor([2, 2])])
    options = 0, 2, False, False, 0
    occupancy = torch.ops.batchrules.ctc_loss_occupancy(*batch, *options)
    batch[position].view(-1)[0] = bad
    got = torch.ops.batchrules.ctc_loss_backward(batch[0].new_ones(()), occupancy, *batch, *options)
    assert got.cpu().isfinite().all()


@pytest.mark.parametrize("classes", [4, 50])
@pytest.mark.parametrize("lengths_on_cpu", [False, True])
def test_a_gpu_matches_stock_on_the_cpu(device, classes, lengths_on_cpu):
    log_probs, *rest = ragged_batch(7, 30, 8, classes)
    moved = log_probs.to(device), *(t if lengths_on_cpu else t.to(device) for t in rest)
    close([t.cpu() for t in ours(*moved)], list(ours(log_probs, *rest)))
    close(per_sample(*moved).cpu(), stock(log_probs, *rest)[1])


def test_a_gpu_gives_one_gradient_in_deterministic_mode(device, deterministic):
    batch = ragged_batch(7, 200, 40, 5)
    moved = batch[0].to(device, torch.float32), *(t.to(device) for t in batch[1:])
    got = per_sample(*moved)
    assert torch.equal(got, per_sample(*moved))
    torch.testing.assert_close(got.cpu().double(), stock(*batch)[1], atol=1e-3, rtol=0)


def test_a_gpus_second_order_matches_the_cpu(device):
    log_probs, *rest = ragged_batch(3, 12, 4, 6)
    v = randn(*log_probs.shape)
    product = lambda x, v: jvp(grad(lambda x: batchrules.ctc_loss(x, *rest)), (x,), (v,))[1]
    close(product(log_probs.to(device), v.to(device)).cpu(), product(log_probs, v))


def test_a_gpu_names_a_bad_label(device):
    log_probs, targets, *lengths = (t.to(device) for t in ragged_batch(3, 12, 4, 6))
    targets[1, 0] = 6
    with pytest.raises(RuntimeError, match=r"targets\[0\] of example 1 is 6"):
        per_sample(log_probs, targets, *lengths)


@pytest.mark.parametrize("position", range(4))
def test_a_sparse_argument_is_refused(position):
    arguments = list(ragged_batch(2, 5, 2, 3))
    arguments[position] = arguments[position].to_sparse()
    with pytest.raises(NotImplementedError, match="must be dense"):
        batchrules.ctc_loss(*arguments)
