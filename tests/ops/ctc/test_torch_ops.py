"""The route of other devices. Most tests in this folder also run it on the CPU."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from ctc_reference import close, ours, ragged_batch, randn, stock
from torch.func import grad, jvp, vmap

import batchrules

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
per_sample = vmap(grad(lambda *a: F.ctc_loss(*a, reduction="sum")), (1, 0, 0, 0), out_dims=1)


def test_a_ragged_batch_is_one_call_of_the_native_kernel(native_route):
    batch = ragged_batch(7, 20, 6, 9)
    with torch.profiler.profile() as profile:
        got = per_sample(*batch)
    native = [event.name for event in profile.events() if event.name.startswith("aten::_ctc")]
    assert native == ["aten::_ctc_loss", "aten::_ctc_loss_backward"]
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


@needs_cuda
@pytest.mark.parametrize("classes", [4, 50])
@pytest.mark.parametrize("lengths_on", ["cpu", "cuda"])
def test_cuda_matches_stock_on_the_cpu(classes, lengths_on):
    log_probs, *rest = ragged_batch(7, 30, 8, classes)
    moved = log_probs.cuda(), *(t.to(lengths_on) for t in rest)
    close([t.cpu() for t in ours(*moved)], list(stock(log_probs, *rest)))
    close(per_sample(*moved).cpu(), stock(log_probs, *rest)[1])


@needs_cuda
def test_cuda_second_order_matches_the_cpu():
    log_probs, *rest = ragged_batch(3, 12, 4, 6)
    v = randn(*log_probs.shape)
    product = lambda x, v: jvp(grad(lambda x: batchrules.ctc_loss(x, *rest)), (x,), (v,))[1]
    close(product(log_probs.cuda(), v.cuda()).cpu(), product(log_probs, v))


@needs_cuda
def test_cuda_names_a_bad_label():
    log_probs, targets, *lengths = (t.cuda() for t in ragged_batch(3, 12, 4, 6))
    targets[1, 0] = 6
    with pytest.raises(RuntimeError, match=r"targets\[0\] of example 1 is 6"):
        per_sample(log_probs, targets, *lengths)


@pytest.mark.parametrize("position", range(4))
def test_a_sparse_argument_is_refused(position):
    arguments = list(ragged_batch(2, 5, 2, 3))
    arguments[position] = arguments[position].to_sparse()
    with pytest.raises(NotImplementedError, match="must be dense"):
        batchrules.ctc_loss(*arguments)
