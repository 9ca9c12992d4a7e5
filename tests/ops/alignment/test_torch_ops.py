"""The route of other devices. Most tests in this folder also run it on the CPU."""

import math
import os
import subprocess
import sys

import pytest
import torch
from alignment_reference import assert_optimal, assert_same, ragged_batch
from simulated_device import SIMULATED, recorded, to_cpu, to_simulated
from torch.func import grad, vmap

from batchrules import forced_align
from batchrules._ops.alignment import torch_ops


@pytest.fixture(params=["whole", "in blocks"])
def any_size(request, monkeypatch):
    if request.param == "in blocks":
        monkeypatch.setattr(torch_ops, "_MOST_MOVES", 0)
        monkeypatch.setattr(torch_ops, "_SCORES_AT_ONCE", 1000)


def check_against_the_cpu(device):
    for dtype in torch.float32, torch.bfloat16:
        log_probs, *rest = ragged_batch(5, 61, 23, 6, dtype)
        for scores in log_probs, log_probs.round():
            result = forced_align(scores.to(device), *rest)
            assert result[0].device.type == device.type
            assert_same(to_cpu(result), forced_align(scores, *rest))
    per_sample = vmap(grad(lambda *batch: forced_align(*batch)[1].sum()))
    moved = [part.to(device) for part in (log_probs, *rest)]
    assert_same(per_sample(*moved).cpu(), per_sample(log_probs, *rest))


def check_errors(device):
    log_probs, targets, *lengths = ragged_batch(3, 12, 4, 6)
    moved = lambda *tensors: (tensor.to(device) for tensor in (*tensors, *lengths))
    with pytest.raises(RuntimeError, match=r"targets\[0\] of example 0 is \d+, but"):
        vmap(forced_align)(*moved(log_probs, targets + 6))
    log_probs[0, 5] = -math.inf
    with pytest.raises(RuntimeError, match="targets of example 0 cannot be aligned"):
        forced_align(*moved(log_probs, targets))


def test_the_device_finds_the_cpus_path(device, any_size):
    check_against_the_cpu(device)


def test_the_device_names_a_bad_example(device):
    check_errors(device)


def test_the_simulated_device_finds_the_cpus_path(any_size):
    check_against_the_cpu(SIMULATED)


def test_the_simulated_device_names_a_bad_example_before_it_indexes_with_it():
    check_errors(SIMULATED)


def test_a_path_that_skips_every_blank_is_found(torch_route, any_size):
    target = torch.arange(100) % 2 + 1
    assert_same(forced_align(torch.randn(100, 3), target)[0], target)


def test_blocks_are_optimal_where_the_target_is_shorter_than_one(torch_route, any_size):
    batch = ragged_batch(3, 200, 2, 4)
    assert_optimal(forced_align(*batch), *batch)


def test_launches_grow_with_the_frames_alone_and_two_copies_come_to_the_host():
    def work_for(*shape):
        batch = to_simulated(ragged_batch(*shape, 6))
        with recorded() as work:
            vmap(forced_align)(*batch)
        assert len(work.to_host) == 2 and not work.to_device
        return len(work.launches)

    assert work_for(2, 20, 3) == work_for(9, 20, 8)
    assert work_for(2, 30, 3) - work_for(2, 20, 3) == 10 * 6


def test_an_environment_variable_selects_it_on_the_cpu():
    code = """
import torch, batchrules
with torch.profiler.profile() as profile:
    batchrules.forced_align(torch.zeros(3, 2), torch.tensor([1]))
assert "aten::gather" in [event.name for event in profile.events()]
"""
    environment = os.environ | {"BATCHRULES_ALIGNMENT_TORCH_OPS": "1"}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0
