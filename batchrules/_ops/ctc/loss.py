"""CTC loss with the true derivative."""

import torch
from torch import Tensor, nn

from batchrules._ops.sequence.arguments import Lengths, as_tensor, check_tensors, moved


@torch.fx.wrap  # as nn.CTCLoss is, CTCLoss is then one node of a symbolic trace
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    fused_log_softmax: bool = False,
) -> Tensor:
    """As `torch.nn.functional.ctc_loss`, but with the true derivative in `log_probs`.

    Stock's gradient has an extra `exp(log_probs)`, which only a `log_softmax` cancels. Here
    `log_probs` may be any scores: shifted by a label prior, or not normalised at all. It works
    inside and outside transforms, with the rules on or off.

    Args:
        log_probs: `(T, N, C)`, or `(T, C)` for one utterance.
        targets: `(N, S)`, padded with anything, or all N targets end to end in one dim.
        input_lengths: `(N,)`, or a sequence of N lengths, each at most T. One utterance may have a
            single number.
        target_lengths: Likewise, each at most S.
        blank: The blank's class, in `[0, C)`.
        reduction: `"none"`, `"sum"`, or `"mean"`, which first divides each loss by the length of
            its target.
        zero_infinity: Give 0, not inf, as the loss of a target that no alignment fits.
        fused_log_softmax: Take `log_probs` as logits. The result is that of a `log_softmax` over
            C before the call, in less time and memory.

    Returns:
        The loss, `()`, or `(N,)` with `reduction="none"` and `(T, N, C)` input. It is float64 if
        `log_probs` is, and otherwise float32.
    """
    reductions = ["none", "mean", "sum"]  # in the order of torch's numbers for them
    if reduction not in reductions:
        raise ValueError(f"ctc_loss: reduction must be 'none', 'mean' or 'sum', not '{reduction}'")
    if not torch.jit.is_scripting():
        check_tensors("ctc_loss", log_probs=log_probs, targets=targets)
        input_lengths = as_tensor("ctc_loss", "input_lengths", input_lengths, log_probs.device)
        target_lengths = as_tensor("ctc_loss", "target_lengths", target_lengths, log_probs.device)
    assert isinstance(input_lengths, Tensor)
    assert isinstance(target_lengths, Tensor)
    is_half = log_probs.dtype == torch.float16 or log_probs.dtype == torch.bfloat16
    as_given = log_probs.dtype == torch.float64 or (fused_log_softmax and is_half)
    if log_probs.is_floating_point() and not as_given:
        log_probs = log_probs.float()
    device = log_probs.device
    arguments = (
        log_probs,
        moved(targets, device),
        moved(input_lengths, device),
        moved(target_lengths, device),
        blank,
        reductions.index(reduction),
        zero_infinity,
    )
    if fused_log_softmax:
        return torch.ops.batchrules.ctc_logits_loss(*arguments, vmap_dims=0)
    return torch.ops.batchrules.ctc_loss(*arguments, stock_gradient=False, vmap_dims=0)


class CTCLoss(nn.CTCLoss):
    """As `torch.nn.CTCLoss`, but with the true derivative.

    Call it with `(log_probs, targets, input_lengths, target_lengths)`. `batchrules.ctc_loss` gives
    their shapes and the meaning of the options.
    """

    __constants__ = [*nn.CTCLoss.__constants__, "fused_log_softmax"]  # noqa: RUF012
    fused_log_softmax: bool = False  # for a pickle that lacks it

    def __init__(
        self,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        fused_log_softmax: bool = False,
    ) -> None:
        super().__init__(blank, reduction, zero_infinity)
        self.fused_log_softmax = fused_log_softmax

    def forward(
        self, log_probs: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths
    ) -> Tensor:
        return ctc_loss(
            log_probs,
            targets,
            input_lengths,
            target_lengths,
            self.blank,
            self.reduction,
            self.zero_infinity,
            self.fused_log_softmax,
        )
