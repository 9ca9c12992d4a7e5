import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jvp, stack_module_state, vmap
from torch.testing import assert_close

import batchrules

pytestmark = pytest.mark.usefixtures("no_fallback")
BATCH, ITEMS, LENGTH, WIDTH = 3, 2, 5, 8
CAUSAL = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)


def inputs():
    lengths = torch.tensor([[5, 2], [3, 4], [1, 5]])
    x = torch.randn(BATCH, ITEMS, LENGTH, WIDTH, dtype=torch.float64)
    return x, torch.arange(LENGTH) >= lengths[..., None]


def scrambled(module):
    """Biases start at zero and an encoder's layers start alike, which would hide mix-ups."""
    for p in module.parameters():
        nn.init.normal_(p, std=0.4)
    return module.double()


def encoder(mask_check=True, **options):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, 0.0, batch_first=True, **options)
    nested = not layer.norm_first
    return scrambled(nn.TransformerEncoder(layer, 2, None, nested, mask_check))


def loop(f, *batch):
    with batchrules.disabled():
        return torch.stack([f(*row) for row in zip(*batch, strict=True)])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("masks", ["", "padding", "causal", "padding causal"])
@pytest.mark.parametrize("weights", ["none", "averaged", "by head"])
@torch.no_grad()
def test_multihead_attention_matches_the_loop(training, masks, weights):
    module = scrambled(nn.MultiheadAttention(WIDTH, 2, batch_first=True)).train(training)

    def f(x, padding):
        results = module(
            *(x, x, x),
            key_padding_mask=padding if "padding" in masks else None,
            attn_mask=CAUSAL if "causal" in masks else None,
            need_weights=weights != "none",
            average_attn_weights=weights == "averaged",
        )
        assert (results[1] is None) == (weights == "none")
        return torch.cat([result.flatten() for result in results if result is not None])

    batch = inputs()
    assert_close(vmap(f)(*batch), loop(f, *batch))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("masks", ["", "padding", "causal", "padding causal"])
@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_encoder_and_its_gradients_match_the_loop(training, masks, options):
    model = encoder(**options).train(training)
    params = dict(model.named_parameters())

    def f(params, x, padding):
        given = CAUSAL if "causal" in masks else None, padding if "padding" in masks else None
        return functional_call(model, params, (x, *given)).masked_fill(padding[..., None], 0)

    def gradient(differentiate, *example):
        grads = differentiate(lambda p: f(p, *example).sin().sum())
        return torch.cat([g.flatten() for g in grads])

    backward = lambda loss: torch.autograd.grad(loss(params), list(params.values()))
    batch = inputs()
    with torch.no_grad():
        assert_close(vmap(f, (None, 0, 0))(params, *batch), loop(lambda *x: f(params, *x), *batch))
    assert_close(
        vmap(lambda *x: gradient(lambda loss: grad(loss)(params).values(), *x))(*batch),
        loop(lambda *x: gradient(backward, *x), *batch),
    )


def test_an_ensemble_in_eval_mode_trains():
    models = [encoder().eval() for _ in range(BATCH)]
    params, _ = stack_module_state(models)
    x, padding = (each[0] for each in inputs())
    bias = torch.randn(LENGTH, LENGTH, dtype=torch.float64)
    for masks in (None, padding), (bias, None):
        outs = vmap(lambda p, masks=masks: functional_call(models[0], p, (x, *masks)))(params)
        expected = torch.stack([model(x, *masks) for model in models])
        assert_close(outs, expected)
    (outs.sin().sum() + expected.sin().sum()).backward()
    for name, p in params.items():
        assert_close(p.grad, torch.stack([model.get_parameter(name).grad for model in models]))


@pytest.mark.parametrize("training", [True, False])
def test_forward_mode_through_a_frozen_encoder_matches_finite_differences(training):
    model = encoder().train(training).requires_grad_(False)
    x, padding = (each[0] for each in inputs())
    tangent, step = torch.randn_like(x), 1e-6
    reference = copy.deepcopy(model).train()
    ahead, behind = (reference(x + h * tangent, None, padding) for h in (step, -step))
    actual = jvp(lambda x: model(x, None, padding), (x,), (tangent,))[1]
    assert_close(actual, (ahead - behind) / (2 * step), atol=1e-6, rtol=1e-6)


def test_per_example_attention_masks_need_is_causal_to_be_given():
    model = encoder()
    x, _ = inputs()
    masks = (torch.rand(BATCH, LENGTH, LENGTH) < 0.4) & ~torch.eye(LENGTH, dtype=torch.bool)
    f = lambda x, mask: model(x, mask, is_causal=False)
    assert_close(vmap(f)(x, masks), loop(f, x, masks))


@torch.no_grad()
def test_an_encoder_that_insists_on_nested_tensors_is_told_what_to_change():
    model = encoder(mask_check=False).eval()
    with pytest.raises(RuntimeError, match="enable_nested_tensor=False"):
        vmap(lambda x, padding: model(x, None, padding))(*inputs())


@pytest.mark.parametrize("norm_first", [False, True])
def test_an_encoder_layers_fast_path_has_the_loops_dtype_under_autocast(norm_first):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True, norm_first=norm_first).eval()
    xs = torch.randn(BATCH, ITEMS, LENGTH, WIDTH)
    with torch.autocast("cpu"), torch.no_grad():
        assert_close(vmap(layer)(xs), torch.stack([layer(x) for x in xs]), atol=0.1, rtol=0.1)
