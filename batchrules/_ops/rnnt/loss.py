"""The transducer loss, with torchaudio's signature."""

import torch
from torch import Tensor, nn

from batchrules._ops.sequence.arguments import Lengths, as_tensor, check_tensors, copied


@torch.fx.wrap  # RNNTLoss is then one node of a symbolic trace
def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
) -> Tensor:
    """The RNN-T loss: minus the log of the probability of each target, summed over its paths.

    It works inside and outside transforms. For one utterance, N may be left out of every shape.

    Args:
        logits: (N, T, U + 1, V), the joiner's output for each frame and each count of labels
            emitted. Past the lengths it may hold anything, and its gradient there is 0.
        targets: (N, U) integers, padded with anything and to any width.
        logit_lengths: (N,), each in [1, T].
        target_lengths: (N,), each in [0, U].
        blank: The blank's class. A negative one counts from the end.
        clamp: If positive, each entry of an utterance's gradient is clipped to [-clamp, clamp]
            before the reduction and the incoming gradient scale it.
        reduction: "none", "sum", or "mean" over the batch.
        fused_log_softmax: If false, `logits` are taken as log-probabilities, normalised or not.

    Returns:
        The loss, (N,) if `reduction` is "none" and otherwise a scalar. It is float32 unless
        `logits` is float64.
    """
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"rnnt_loss: reduction must be 'none', 'mean' or 'sum', not '{reduction}'")
    if not torch.jit.is_scripting():
        check_tensors("rnnt_loss", logits=logits, targets=targets)
        logit_lengths = as_tensor("rnnt_loss", "logit_lengths", logit_lengths, logits.device)
        target_lengths = as_tensor("rnnt_loss", "target_lengths", target_lengths, logits.device)
    assert isinstance(logit_lengths, Tensor)
    assert isinstance(target_lengths, Tensor)
    if logits.dim() not in (3, 4):
        raise RuntimeError(
            "rnnt_loss: logits must have shape (N, T, U + 1, V) or (T, U + 1, V), "
            f"but has shape {list(logits.shape)}"
        )
    losses, _ = torch.ops.batchrules.rnnt_loss(
        logits,
        copied(targets, logits.device),
        _copy_of_lengths(logit_lengths, logits),
        _copy_of_lengths(target_lengths, logits),
        blank,
        clamp,
        fused_log_softmax,
    )
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _copy_of_lengths(lengths: Tensor, logits: Tensor) -> Tensor:
    copy = copied(lengths, logits.device)
    return copy[0] if logits.dim() == 3 and list(copy.shape) == [1] else copy


class RNNTLoss(nn.Module):
    """`batchrules.rnnt_loss` as a module, in place of `torchaudio.transforms.RNNTLoss`."""

    def __init__(
        self,
        blank: int = -1,
        clamp: float = -1.0,
        reduction: str = "mean",
        fused_log_softmax: bool = True,
    ) -> None:
        super().__init__()
        self.blank = blank
        self.clamp = float(clamp)  # for TorchScript
        self.reduction = reduction
        self.fused_log_softmax = fused_log_softmax

    def forward(
        self, logits: Tensor, targets: Tensor, logit_lengths: Lengths, target_lengths: Lengths
    ) -> Tensor:
        return rnnt_loss(
            logits,
            targets,
            logit_lengths,
            target_lengths,
            self.blank,
            self.clamp,
            self.reduction,
            self.fused_log_softmax,
        )
