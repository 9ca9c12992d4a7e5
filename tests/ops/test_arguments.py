"""What ctc_loss, forced_align and rnnt_loss accept alike."""

import numpy as np
import pytest
import torch
from torch.func import vmap
from version_marks import needs_torchscript

import batchrules

TARGETS = torch.tensor([[1, 2], [3, -100]])
LENGTHS = torch.tensor([6, 5]), torch.tensor([2, 1])
# The shape of the scores, and the name of their lengths.
CASES = {
    "ctc_loss": ((6, 2, 5), "input_lengths"),
    "forced_align": ((2, 6, 5), "input_lengths"),
    "rnnt_loss": ((2, 6, 3, 5), "logit_lengths"),
}
each_function = pytest.mark.parametrize("name", CASES)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@each_function
@pytest.mark.parametrize("spell", [np.array, tuple, lambda lengths: list(torch.tensor(lengths))])
def test_lengths_may_be_any_sequence_of_integers(name, spell):
    function, scores = getattr(batchrules, name), torch.randn(CASES[name][0])
    got = function(scores, TARGETS, *(spell(lengths.tolist()) for lengths in LENGTHS))
    assert_same(got, function(scores, TARGETS, *LENGTHS))


@each_function
def test_a_list_may_hold_a_batched_length(name, no_fallback):
    function, scores = getattr(batchrules, name), torch.randn(CASES[name][0])
    listed = lambda frames: function(scores, TARGETS, [6, frames], [2, 1])
    whole = lambda frames: function(scores, TARGETS, frames, LENGTHS[1])
    frames = torch.tensor([[6, 5], [6, 3]])
    assert_same(vmap(listed)(frames[:, 1]), vmap(whole)(frames))


@each_function
@pytest.mark.parametrize("lengths", [[6, None], "65", [6, [5]], [6, 2**70]], ids=repr)
def test_lengths_that_are_not_numbers_are_named(name, lengths):
    shape, argument = CASES[name]
    with pytest.raises(TypeError, match=f"{name}: {argument} must be a tensor or ints"):
        getattr(batchrules, name)(torch.randn(shape), TARGETS, lengths, [2, 1])


@each_function
def test_empty_targets_may_have_the_default_dtype(name):
    function, scores = getattr(batchrules, name), torch.randn(CASES[name][0])
    got = function(scores, torch.tensor([[], []]), [6, 5], [0, 0])
    assert_same(got, function(scores, TARGETS, [6, 5], [0, 0]))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("ctc_loss", batchrules.CTCLoss(fused_log_softmax=True)),
        ("forced_align", batchrules.forced_align),
        ("rnnt_loss", batchrules.RNNTLoss(clamp=1)),
        ("rnnt_loss", batchrules.rnnt_loss),
    ],
)
@needs_torchscript
def test_torchscript_compiles_it(name, function):
    arguments = torch.randn(CASES[name][0]), TARGETS, *LENGTHS
    assert_same(torch.jit.script(function)(*arguments), function(*arguments))


@each_function
def test_dynamo_takes_lists_of_lengths_in_one_graph(name):
    function, scores = getattr(batchrules, name), torch.randn(CASES[name][0])
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for frames in [6, 5], [4, 3]:
        assert_same(*(f(scores, TARGETS, frames, [2, 1]) for f in (compiled, function)))
