"""CTC forced alignment, with torchaudio's signature."""

from collections.abc import Sequence

import torch
from torch import Tensor

Lengths = Tensor | Sequence[int] | int | None


def forced_align(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths = None,
    target_lengths: Lengths = None,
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
    for name, value in (("log_probs", log_probs), ("targets", targets)):
        if not isinstance(value, Tensor):
            raise TypeError(f"forced_align: {name} must be a tensor, not {type(value).__name__}")
    if log_probs.dim() not in (2, 3) or targets.dim() != log_probs.dim() - 1:
        raise RuntimeError(
            "forced_align: log_probs and targets must have shapes (N, T, C) and (N, S), or (T, C) "
            f"and (S,), but have shapes {list(log_probs.shape)} and {list(targets.shape)}"
        )
    # torch.tensor([]) is floating point.
    dtype = torch.long if targets.is_floating_point() and targets.numel() == 0 else targets.dtype
    # The backward pass gets copies, so a caller may refill these tensors before it runs.
    labels, scores = torch.ops.batchrules.forced_align.default(
        log_probs,
        targets.to(log_probs.device, dtype, copy=True),
        _copy_of_lengths("input_lengths", input_lengths, log_probs.shape[-2], log_probs),
        _copy_of_lengths("target_lengths", target_lengths, targets.shape[-1], log_probs),
        blank,
    )
    return labels.int() if dtype == torch.int32 else labels, scores


def _copy_of_lengths(name: str, lengths: Lengths, default: int, log_probs: Tensor) -> Tensor:
    device = log_probs.device
    if lengths is None:
        return torch.full((), default, dtype=torch.long, device=device).expand(log_probs.shape[:-2])
    if isinstance(lengths, Tensor):
        copy = lengths.to(device, copy=True)
    elif isinstance(lengths, int | list | tuple):
        copy = torch.tensor(lengths, dtype=None if lengths else torch.long, device=device)
    else:
        kind = type(lengths).__name__
        raise TypeError(f"forced_align: {name} must be a tensor or ints, not {kind}")
    # One utterance's length may be a number or a list of one.
    if copy.dim() != log_probs.dim() - 2 and copy.shape in ((), (1,)):
        return copy.reshape((1,) * (log_probs.dim() - 2))
    return copy
