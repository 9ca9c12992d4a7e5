import inspect
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_ctc import utterance_loss
from torch.func import grad_and_value, vmap
from torch.testing import assert_close

import batchrules

kinds = pytest.mark.parametrize("kind", ["wav2vec2", "hubert"])
PLAIN = {"layerdrop": 0.0, "apply_spec_augment": False}
NO_DROPOUT = {
    f"{name}_dropout": 0.0 for name in ("hidden", "activation", "attention", "feat_proj", "final")
}
LAYER_NORM = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}


@pytest.fixture
def batch():
    mask = (torch.arange(600) < torch.tensor([[600], [410], [333]])).long()
    labels = torch.tensor([[5, 5, 9, -100], [7, -100, -100, -100], [3, 8, 3, 4]])
    return torch.randn(3, 600, dtype=torch.float64) * mask, mask, labels


def ours(model, batch, **options):
    fn = batchrules.per_sample_grad(partial(utterance_loss, model), **options)
    return fn(dict(model.named_parameters()), *batch)


def stock(model, batch, unpadded=False, before_each=lambda: None):
    """The gradients of the model's own loss, one row at a time."""
    params, rows, losses = dict(model.named_parameters()), [], []
    with batchrules.disabled():
        for audio, mask, labels in zip(*batch, strict=True):
            end = mask.sum() if unpadded else None
            before_each()
            losses.append(model(audio[None, :end], mask[None, :end], labels=labels[None]).loss)
            rows.append(torch.autograd.grad(losses[-1], params.values(), materialize_grads=True))
    grads = map(torch.stack, zip(*rows, strict=True))
    return dict(zip(params, grads, strict=True)), torch.stack(losses).detach()


def relative_error(got, want):
    got, want = (torch.cat([g.flatten(1) for g in grads.values()], 1) for grads in (got, want))
    return ((got - want).norm(dim=1) / want.norm(dim=1)).max()


# Hugging Face takes the loss in float32 whatever the model's dtype, and stock's is this accurate.
TOLERANCE = 1e-4


@kinds
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize(
    "options",
    [{}, LAYER_NORM | {"ctc_loss_reduction": "mean"}, {"attn_implementation": "eager"}],
    ids=["base", "large", "eager"],
)
def test_it_gives_the_models_own_loss_and_gradients(
    tiny_speech_model, batch, no_fallback, kind, training, options
):
    model = tiny_speech_model(kind, **PLAIN, **NO_DROPOUT, **options).double().train(training)
    want, want_losses = stock(model, batch)
    fn = vmap(grad_and_value(partial(utterance_loss, model)), (None, 0, 0, 0))
    got, losses = fn(dict(model.named_parameters()), *batch)
    assert_close(losses, want_losses)
    assert relative_error(got, want) < TOLERANCE
    assert relative_error(ours(model, batch, chunk_size=2), want) < TOLERANCE


def test_it_takes_a_float_mask_and_drops_padding_anywhere_in_the_labels(
    tiny_speech_model, batch, no_fallback
):
    model = tiny_speech_model("wav2vec2").double().eval()
    pad = model.config.pad_token_id
    labels = torch.tensor([[5, pad, 9, -100], [-100, -100, 7, 4], [3, 8, pad, pad]])
    batch = batch[0], batch[1].double(), labels
    assert relative_error(ours(model, batch), stock(model, batch)[0]) < TOLERANCE


@kinds
def test_same_randomness_keeps_dropout_and_layerdrop(tiny_speech_model, batch, kind):
    model = tiny_speech_model(kind, apply_spec_augment=False, layerdrop=0.5).double().train()
    for seed in range(3):
        want, _ = stock(model, batch, before_each=partial(torch.manual_seed, seed))
        torch.manual_seed(seed)
        assert relative_error(ours(model, batch, chunk_size=2, randomness="same"), want) < TOLERANCE


@kinds
def test_different_randomness_gives_each_example_its_own_dropout(
    tiny_speech_model, batch, no_fallback, kind
):
    model = tiny_speech_model(kind, **PLAIN).double().train()
    twins = [part[[1, 1]] for part in batch]
    first, second = ours(model, twins, randomness="different")["lm_head.weight"]
    assert first.isfinite().all()
    assert not torch.allclose(first, second)


@kinds
def test_spec_augment_shares_one_mask_in_a_chunk(tiny_speech_model, batch, kind):
    model = (
        tiny_speech_model(kind, layerdrop=0.0, mask_time_length=3, **NO_DROPOUT).double().train()
    )
    full = [part[[0, 0]] for part in batch]
    want, _ = stock(model, full, before_each=partial(np.random.seed, 0))
    assert want[f"{kind}.masked_spec_embed"].any()
    np.random.seed(0)
    assert relative_error(ours(model, full), want) < TOLERANCE


@pytest.mark.parametrize(
    ("kind", "options", "matters"),
    [
        ("wav2vec2", LAYER_NORM, False),
        ("hubert", LAYER_NORM, False),
        ("wav2vec2", {"feat_extract_norm": "group"}, True),
        ("hubert", {"feat_extract_norm": "group"}, True),
        ("wav2vec2", LAYER_NORM | {"add_adapter": True, "num_adapter_layers": 1}, True),
        ("hubert", LAYER_NORM | {"conv_pos_batch_norm": True}, True),
    ],
)
def test_where_padding_changes_the_gradient(tiny_speech_model, batch, kind, options, matters):
    model = tiny_speech_model(kind, **options).double().eval()
    for name, buffer in model.named_buffers():
        if name.endswith("running_mean"):
            buffer.normal_()  # as training would leave it
    got = ours(model, batch)
    assert relative_error(got, stock(model, batch)[0]) < TOLERANCE
    error = relative_error(got, stock(model, batch, unpadded=True)[0])
    assert error > 0.01 if matters else error < TOLERANCE


@kinds
def test_the_models_own_labels_mask_and_layerdrop_cannot_be_mapped(tiny_speech_model, batch, kind):
    options = {"apply_spec_augment": False, "layerdrop": 0.5, "num_hidden_layers": 8}
    model = tiny_speech_model(kind, **options).double().eval()
    audio, mask, labels = (part[:, None] for part in batch)
    with pytest.raises(RuntimeError, match="data-dependent control flow"):
        vmap(lambda audio, labels: model(audio, labels=labels).loss)(audio, labels)
    with pytest.raises(RuntimeError, match="vmap: "):
        vmap(lambda audio, mask: model(audio, mask).logits)(audio, mask)
    with pytest.raises(RuntimeError, match="data-dependent control flow"):
        vmap(lambda audio: model.train()(audio).logits, randomness="different")(audio)


def test_the_model_is_left_as_it_was_after_an_error(tiny_speech_model, batch):
    model = tiny_speech_model("wav2vec2").double().eval()
    before = model(batch[0]).logits
    with pytest.raises(RuntimeError, match="randomness"):
        ours(model.train(), batch)
    assert model.eval()(batch[0]).logits.equal(before)


def test_the_manual_shows_this_very_function():
    page = Path(__file__).parents[2] / "docs" / "per-sample.md"
    assert inspect.getsource(utterance_loss) in page.read_text(encoding="utf-8")
