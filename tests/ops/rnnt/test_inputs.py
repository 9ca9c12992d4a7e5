"""What the public function and module accept, and how they refuse the rest."""

import math
import pickle

import pytest
import torch
from rnnt_reference import close, losses, padding, ragged_batch, randn, reference, with_gradient
from torch.func import grad, jvp, vmap

from batchrules import RNNTLoss, rnnt_loss

pytestmark = pytest.mark.usefixtures("either_route")


def test_mean_is_the_plain_mean_over_the_batch():
    batch = ragged_batch(4, 4, 3, 5)
    close(rnnt_loss(*batch), reference(*batch).mean())
    close(rnnt_loss(*batch, reduction="sum"), reference(*batch).sum())


def test_clamp_clips_the_gradient_before_it_is_scaled():
    logits, *rest = ragged_batch(4, 4, 3, 5)
    loss, gradient = with_gradient(reference, logits, *rest)
    got = with_gradient(lambda *a: -3 * rnnt_loss(*a, clamp=0.2), logits, *rest)
    assert gradient.abs().max() > 0.2
    close(got, (-3 * loss.mean(), -3 / 4 * gradient.clamp(-0.2, 0.2)))
    for none in (0, math.inf, 1e300):
        close(with_gradient(losses, logits.float(), *rest, clamp=none)[1], gradient, 1e-5)


def test_the_module_passes_its_options_and_pickles():
    batch, options = ragged_batch(3, 4, 3, 5), (0, 0.1, "sum", False)
    module = pickle.loads(pickle.dumps(RNNTLoss(*options)))
    expected = with_gradient(rnnt_loss, *batch, *options)
    close(with_gradient(module, *batch), expected, 0)
    close(torch.fx.symbolic_trace(module)(*batch), expected[0], 0)
    close(RNNTLoss()(*batch), rnnt_loss(*batch), 0)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "uint64"])
def test_any_integer_dtype(dtype):
    logits, *rest = ragged_batch(3, 4, 3, 5)
    narrow = [tensor.to(getattr(torch, dtype)) for tensor in rest]
    close(with_gradient(losses, logits, *narrow), with_gradient(reference, logits, *rest))


def test_lengths_may_be_lists_and_one_utterance_needs_no_batch_dim():
    logits, targets, *lengths = batch = ragged_batch(3, 4, 3, 5)
    expected = reference(*batch)
    close(losses(logits, targets, *(t.tolist() for t in lengths)), expected)
    for form in (
        lambda t: t[1],
        lambda t: t[1:2],
        lambda t: t[1].item(),
        lambda t: t[1:2].tolist(),
    ):
        close(losses(logits[1], targets[1], *map(form, lengths)), expected[1])


LAYOUTS = {
    "classes first": lambda x: x.movedim(-1, 0).contiguous().movedim(0, -1),
    "frames first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "positions before frames": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "every other": lambda x: torch.stack([x, x + 1], -1)[..., 0],
    "narrowed": lambda x: torch.cat([x + 1, x], -1)[..., x.shape[-1] :],
    "expanded": lambda x: x[:, :, :1].expand(x.shape),
}


@pytest.mark.vector_kernel
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(layout, dtype, fused):
    logits, *rest = ragged_batch(3, 4, 3, 21)
    x, v = (LAYOUTS[layout](t.to(dtype)) for t in (logits, randn(*logits.shape)))
    strided = [LAYOUTS["every other"](t) for t in rest]

    def derivatives(x, v, rest):
        x = x.detach().requires_grad_()
        each = losses(x, *rest, fused_log_softmax=fused)
        (gradient,) = torch.autograd.grad(each.sum(), x, create_graph=True)
        return each, gradient, torch.autograd.grad(gradient, x, v)

    expected = derivatives(x.contiguous(), v.contiguous(), rest)
    close(derivatives(x, v, strided), expected, 1e-12 if dtype == torch.float64 else 2**-7)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("junk", [math.nan, math.inf, -math.inf, 1e300])
def test_padding_may_hold_anything_at_every_order(junk, fused):
    logits, targets, *lengths = ragged_batch(4, 4, 3, 5)
    logits = torch.nn.functional.pad(logits, (0, 0, 0, 2, 0, 3))
    targets = torch.nn.functional.pad(targets, (0, 7), value=2**40)
    v, padded = randn(*logits.shape), padding(logits, *lengths)

    def derivatives(function, x, v):
        f = lambda x: function(x, targets, *lengths, fused_log_softmax=fused).sum()
        slope = lambda x: jvp(f, (x,), (v,))[1]
        return jvp(grad(f), (x,), (v,)), jvp(slope, (x,), (v,)), grad(slope)(x), f(x)

    got = derivatives(losses, logits.masked_fill(padded, junk), v.masked_fill(padded, junk))
    close(got, derivatives(reference, logits, v))


def test_targets_may_be_narrower_than_the_logits():
    logits, targets, logit_lengths, target_lengths = ragged_batch(3, 4, 3, 5)
    for width in (0, 2):
        batch = logits, targets[:, :width], logit_lengths, target_lengths.clamp(max=width)
        close(with_gradient(losses, *batch), with_gradient(reference, *batch))


@pytest.mark.parametrize("shape", [(0, 4, 3, 5), (0, 0, 0, 5)])
def test_an_empty_batch(shape):
    batch = randn(*shape), torch.zeros(0, 2, dtype=torch.long), [], []
    loss, gradient = with_gradient(losses, *batch)
    assert (loss.shape, gradient.shape) == ((0,), shape)
    assert rnnt_loss(*batch, reduction="sum") == 0


def test_labels_and_lengths_may_be_refilled_before_the_backward_pass():
    logits, *rest = ragged_batch(3, 4, 3, 5)
    expected = with_gradient(reference, logits, *rest)[1]
    loss = rnnt_loss(logits.requires_grad_(), *rest, reduction="sum")
    for tensor in rest:
        tensor.fill_(1)
    loss.backward()
    close(logits.grad, expected)


def test_autocast_changes_nothing():
    logits, *rest = ragged_batch(3, 4, 3, 5)
    expected = with_gradient(losses, logits.float(), *rest)
    with torch.autocast("cpu"):
        close(with_gradient(losses, logits.float(), *rest), expected, 0)


@pytest.mark.parametrize(
    ("argument", "index", "value", "message"),
    [
        (1, (1, 2), 5, r"targets\[2\] of example 1 is 5, but labels must be in \[0, 5\)"),
        (1, (2, 0), -100, r"(?s)targets\[0\] of example 2 is -100.*target_lengths \(3\)"),
        (2, 1, 5, r"logit_lengths of example 1 is 5, but must be in \[1, 4\]"),
        (2, 2, 0, "logit_lengths of example 2 is 0"),
        (2, 0, -(2**63), "logit_lengths of example 0 is -9"),
        (3, 1, -1, r"target_lengths of example 1 is -1, but must be in \[0, 4\]"),
        (3, 1, 2**63 - 1, "target_lengths of example 1 is 9"),
        (3, 2, 4, r"target_lengths of example 2 is 4, so logits needs U \+ 1 = 5 positions"),
    ],
)
def test_a_bad_value_is_named_with_its_example(argument, index, value, message):
    batch = [randn(3, 4, 4, 5), torch.ones(3, 4).long(), torch.full((3,), 4), torch.full((3,), 3)]
    batch[argument][index] = value
    with pytest.raises(RuntimeError, match=message):
        rnnt_loss(*batch)
    with pytest.raises(RuntimeError, match=message):
        vmap(grad(rnnt_loss))(*batch)
    with pytest.raises(RuntimeError, match=message):
        vmap(rnnt_loss)(*(t[:, None] for t in batch))


def test_examples_are_counted_from_the_outermost_vmap():
    batch = [t.unflatten(0, (2, 3)) for t in ragged_batch(6, 4, 3, 5)]
    batch[2][1, 2] = 9
    with pytest.raises(RuntimeError, match=r"logit_lengths of example \(1, 2\) is 9"):
        vmap(rnnt_loss)(*batch)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"reduction": "avg"}, ValueError, "reduction must be"),
        ({"blank": 5}, RuntimeError, r"blank is 5, but must be in \[-5, 5\)"),
        ({"blank": -6}, RuntimeError, "blank is -6"),
        ({"logits": torch.zeros(3, 4, 4, 0)}, RuntimeError, "logits has 0 classes"),
        ({"logits": torch.zeros(3, 0, 4, 5)}, RuntimeError, "a path needs a frame"),
        ({"logits": torch.zeros(3, 4, 0, 5)}, RuntimeError, "positions, but has 0"),
        ({"logits": torch.zeros(4, 5)}, RuntimeError, "logits must have shape"),
        ({"logits": torch.zeros(3, 4, 5)}, RuntimeError, "targets must have one padded row"),
        ({"logits": torch.zeros(3, 4, 4, 5).long()}, NotImplementedError, "logits must be float"),
        ({"logits": torch.zeros(3, 4, 4, 5).to_sparse()}, NotImplementedError, "must be dense"),
        ({"logits": [1.0]}, TypeError, "logits must be a tensor"),
        ({"targets": [[1]]}, TypeError, "targets must be a tensor"),
        ({"targets": torch.ones(3, 3)}, RuntimeError, "targets must hold integers"),
        ({"targets": torch.ones(9).long()}, RuntimeError, "targets must have one padded row"),
        ({"targets": torch.ones(1, 3).long()}, RuntimeError, "targets must have one padded row"),
        ({"logit_lengths": [4, 4]}, RuntimeError, "logit_lengths must have one value"),
        ({"logit_lengths": None}, TypeError, "logit_lengths must be a tensor"),
        ({"target_lengths": [1.0, 1, 1]}, RuntimeError, "target_lengths must hold integers"),
        ({"target_lengths": [True] * 3}, RuntimeError, "target_lengths must hold integers"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    names = "logits", "targets", "logit_lengths", "target_lengths"
    with pytest.raises(error, match=message):
        rnnt_loss(**dict(zip(names, ragged_batch(3, 4, 3, 5), strict=True)) | change)


@pytest.mark.parametrize(
    "shape",
    [(1, 10**6, 10**5, 2), (1, 1000, 1000, 10**9), (10**5, 1000, 400, 2), (5 * 10**9, 1, 2, 2)],
    ids=str,
)
def test_an_absurd_size_is_refused(shape):
    ones = torch.ones((), dtype=torch.long).expand(shape[0])
    with pytest.raises(RuntimeError, match=r"past the limit .* Split"):
        rnnt_loss(torch.zeros(()).expand(shape), ones[:, None], ones, ones)
