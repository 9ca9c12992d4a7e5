"""Expanded tensors describe calls that no machine could finish."""

import pytest
import torch
from torch.func import vmap

import batchrules
from batchrules._ops.ctc import torch_ops


def full(value, *shape):
    return torch.tensor(value).expand(shape)


def ctc_batch(count, frames, length):
    lengths = full(frames, count), full(length, count)
    return full(0.0, frames, count, 3), full(1, count, length), *lengths


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("sizes", "excess"),
    [
        ((10**6, 10**5, 2), "frames"),
        ((10**9, 10**3, 1), "cells"),
        ((10**4, 10**5, 10**4), "cells"),
        ((10**11, 1, 0), "utterances"),
        ((10**6, 1, 10**6), "labels"),
    ],
    ids=str,
)
def test_an_absurd_ctc_batch_is_refused(sizes, excess, fused):
    with pytest.raises(RuntimeError, match=f"ctc_loss: .* {excess}.* past the limit .* Split"):
        batchrules.ctc_loss(*ctc_batch(*sizes), fused_log_softmax=fused)


@pytest.mark.parametrize("sizes", [(10**6, 10**5, 2), (10**11, 1, 0), (10**6, 1, 10**6)], ids=str)
def test_the_backend_of_other_devices_refuses_it_too(sizes):
    with pytest.raises(RuntimeError, match="past the limit"):
        torch_ops.KERNELS["ctc_loss"](*ctc_batch(*sizes), 0, 1, False, False, 0)


def test_the_examples_of_vmap_count_towards_the_limit():
    log_probs, *rest = ctc_batch(10, 10**5, 2)
    with pytest.raises(RuntimeError, match=r"1e\+11 frames"):
        vmap(lambda x: batchrules.ctc_loss(x, *rest))(log_probs.expand(10**5, -1, -1, -1))


def test_padding_does_not_count_towards_the_limit():
    log_probs, *rest = ctc_batch(1000, 3, 1)
    padded = batchrules.ctc_loss(log_probs[:1].expand(10**10, -1, -1), *rest)
    assert padded == batchrules.ctc_loss(log_probs, *rest)


def test_a_target_that_cannot_fit_costs_only_its_labels():
    log_probs, targets, *lengths = ctc_batch(1, 10**6, 2 * 10**6)
    assert batchrules.ctc_loss(log_probs, targets, *lengths) == torch.inf


def test_a_bad_length_is_reported_as_such():
    log_probs, targets, _, target_lengths = ctc_batch(2, 10**11, 1)
    with pytest.raises(RuntimeError, match="input_lengths of example 0 is -1"):
        batchrules.ctc_loss(log_probs, targets, [-1, 3], target_lengths)
