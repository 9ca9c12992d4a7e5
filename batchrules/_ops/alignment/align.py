"""CTC forced alignment, with torchaudio's signature."""

import torch
from torch import Tensor

from batchrules._ops.sequence.arguments import Lengths, as_tensor, check_tensors, copied


def forced_align(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths | None = None,
    target_lengths: Lengths | None = None,
    blank: int = 0,
) -> tuple[Tensor, Tensor]:
    """Find each utterance's most likely CTC alignment.

    It works inside and outside transforms. For one utterance, N may be left out of every shape.
    A target that cannot be aligned raises an error that names its example.

    Args:
        log_probs: (N, T, C), with the batch first, unlike `ctc_loss`. Past the lengths it may hold
            anything.
        targets: (N, S) integers other than `blank`, padded with anything.
        input_lengths: (N,), each in [0, T]. By default all are T.
        target_lengths: (N,), each in [0, S]. By default all are S.
        blank: The blank's class.

    Returns:
        The label at each frame and its score, both (N, T). Frames past a length get the blank and
        a score of 0. The labels are int32 if `targets` is, and otherwise int64. The scores are
        entries of `log_probs`, and are differentiable with the path held fixed.
    """
    if not torch.jit.is_scripting():
        check_tensors("forced_align", log_probs=log_probs, targets=targets)
    if log_probs.dim() not in (2, 3) or targets.dim() != log_probs.dim() - 1:
        raise RuntimeError(
            "forced_align: log_probs and targets must have shapes (N, T, C) and (N, S), or (T, C) "
            f"and (S,), but have shapes {list(log_probs.shape)} and {list(targets.shape)}"
        )
    labels, scores = torch.ops.batchrules.forced_align(
        log_probs,
        copied(targets, log_probs.device),
        _copy_of_lengths("input_lengths", input_lengths, log_probs.shape[-2], log_probs),
        _copy_of_lengths("target_lengths", target_lengths, targets.shape[-1], log_probs),
        blank,
    )
    return labels.to(torch.int32) if targets.dtype == torch.int32 else labels, scores


def _copy_of_lengths(name: str, lengths: Lengths | None, default: int, log_probs: Tensor) -> Tensor:
    device = log_probs.device
    if lengths is None:
        return torch.full((), default, dtype=torch.long, device=device).expand(log_probs.shape[:-2])
    if not torch.jit.is_scripting():
        lengths = as_tensor("forced_align", name, lengths, device)
    assert isinstance(lengths, Tensor)
    copy = copied(lengths, device)
    # One utterance's length may be a number or a list of one.
    if copy.dim() != log_probs.dim() - 2 and copy.dim() <= 1 and copy.numel() == 1:
        return copy.reshape([1] * (log_probs.dim() - 2))
    return copy
