"""vmap and the gradient functions, against loops."""

import itertools

import pytest
import torch
from gradient_checks import check
from rnnt_reference import close, losses, ragged_batch, randn, reference, with_gradient
from torch.func import grad, grad_and_value, jvp, vmap

import batchrules

pytestmark = pytest.mark.usefixtures("either_route")


def derivatives(loss):
    def run(x, *rest):
        return jvp(grad_and_value(lambda x: loss(x, *rest).square().sum()), (x,), (x.cos(),))

    return run


@pytest.mark.parametrize(
    "in_dims", [dims for dims in itertools.product([None, -1], repeat=4) if -1 in dims], ids=str
)
def test_any_mix_of_batched_arguments(in_dims):
    labels, lengths = torch.randint(3, (2, 2, 3)), torch.tensor([[2, 0, 1], [1, 2, 2]])
    every = randn(2, 3, 3, 4, 3), labels, lengths.flip(0) + 1, lengths
    pick = lambda i: [t[..., i if dim else 0] for t, dim in zip(every, in_dims, strict=True)]
    batch = [t if dim else t[..., 0] for t, dim in zip(every, in_dims, strict=True)]
    got = vmap(derivatives(losses), in_dims)(*batch)
    for i in range(3):
        row = torch.utils._pytree.tree_map(lambda t, i=i: t[i], got)
        close(row, derivatives(reference)(*pick(i)))

    outside = with_gradient(vmap(losses, in_dims), *batch)
    looped = lambda x: torch.stack(
        [reference(x[..., i] if in_dims[0] else x, *pick(i)[1:]) for i in range(3)]
    )
    close(outside, with_gradient(looped, batch[0]))


def test_nested_vmaps_score_every_target_against_every_utterance():
    logits, targets, logit_lengths, target_lengths = ragged_batch(3, 4, 2, 4)
    one = grad_and_value(batchrules.rnnt_loss)
    table = vmap(vmap(one, (None, 0, None, 0)), (0, None, 0, None))
    gradients, values = table(logits, targets, logit_lengths, target_lengths)
    for i, j in itertools.product(range(3), repeat=2):
        pair = logits[[i]], targets[[j]], logit_lengths[[i]], target_lengths[[j]]
        close((values[[i], j], gradients[[i], j]), with_gradient(reference, *pair))


def test_vmap_of_no_examples():
    batch = [t[:0] for t in ragged_batch(3, 4, 2, 4)]
    assert vmap(grad(batchrules.rnnt_loss))(*batch).shape == (0, 4, 3, 4)


def test_it_stays_batched_with_the_rules_off():
    batch = ragged_batch(3, 4, 2, 4)
    with batchrules.disabled():
        close(vmap(grad(batchrules.rnnt_loss))(*batch), with_gradient(reference, *batch)[1])


def test_per_sample_and_clipped_gradients_of_a_transducer():
    params = {"encoder": randn(6, 8), "embedding": randn(5, 8), "joiner": randn(8, 5)}

    def loss_with(loss):
        def loss_fn(params, features, labels, frames, length):
            history = torch.nn.functional.pad(labels.clamp(min=0), (1, 0), value=4)
            hidden = (features @ params["encoder"])[:, None] + params["embedding"][history]
            logits = hidden.tanh() @ params["joiner"]
            return loss(logits[None], labels[None], frames[None], length[None]).sum()

        return loss_fn

    batch = randn(6, 4, 6), *ragged_batch(6, 4, 3, 5)[1:]
    check(loss_with(losses), params, *batch, batched=True, reference=loss_with(reference))
