"""The loss of a Hugging Face Wav2Vec2ForCTC or HubertForCTC, in a form that vmap can run."""

from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch.func import functional_call


def utterance_loss(model, params, audio, attention_mask, labels):
    """`model(audio, attention_mask, labels=labels).loss` for one row of a padded batch."""
    config, encoder = model.config, model.base_model.encoder
    frames = samples = attention_mask.count_nonzero()
    for kernel, stride in zip(config.conv_kernel, config.conv_stride, strict=True):
        frames = (frames - kernel) // stride + 1

    def is_speech(hidden):  # hidden: (1, frames, channels)
        return torch.arange(hidden.shape[1], device=hidden.device) < frames

    def zero_padding(_, args):
        return args[0].where(is_speech(args[0])[:, None], 0)

    def mask_attention(_, args, kwargs):
        bias = torch.where(is_speech(args[0]), 0, -torch.inf).to(args[0].dtype)
        return args, kwargs | {"attention_mask": bias[None, None, None]}

    with ExitStack() as hooks:  # they do the work of attention_mask=
        hooks.enter_context(encoder.register_forward_pre_hook(zero_padding))
        for layer in encoder.layers:
            hooks.enter_context(layer.register_forward_pre_hook(mask_attention, with_kwargs=True))
        logits = functional_call(model, params, audio[None]).logits[0]

    ignored = (labels < 0) | (labels == config.pad_token_id)
    return F.ctc_loss(
        logits.log_softmax(-1, dtype=torch.float32),
        labels[ignored.argsort(stable=True)],  # those that count come first
        model._get_feat_extract_output_lengths(samples),
        (~ignored).sum(),
        blank=config.pad_token_id,
        reduction=config.ctc_loss_reduction,
        zero_infinity=config.ctc_zero_infinity,
    )
