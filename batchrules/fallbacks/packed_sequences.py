"""Packing and padding sequences whose lengths all examples share.

Stock reads the lengths through a pointer, which a transform's wrapper lacks, and copies into
unbatched buffers.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules._core.plumbing import intercept
from batchrules._core.tables import aten
from batchrules._ops.rnn.lengths import runs_of, shared_integers


def _lengths_or_batch_sizes(sizes: list[int]) -> list[int]:
    """Converts descending lengths to batch sizes. The same steps convert them back."""
    result: list[int] = []
    for count in range(len(sizes), 0, -1):
        result += [count] * (sizes[count - 1] - len(result))
    return result


def _pack(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    sizes = shared_integers(lengths, "lengths")
    input = input.transpose(0, 1) if batch_first else input
    steps, batch = input.shape[:2]
    if len(sizes) != batch or not 0 < min(sizes) <= max(sizes) <= steps:
        raise RuntimeError(f"'lengths' must be {batch} numbers from 1 to {steps}, but is {sizes}")
    if sizes != sorted(sizes, reverse=True):
        raise RuntimeError(
            f"'lengths' must be sorted in decreasing order, but is {sizes}. "
            "Pass enforce_sorted=False to have it sorted."
        )
    batch_sizes = _lengths_or_batch_sizes(sizes)
    runs = runs_of(batch_sizes)
    pieces = input[: sizes[0]].split([steps for steps, _ in runs])
    rows = [piece[:, :batch].flatten(0, 1) for piece, (_, batch) in zip(pieces, runs, strict=True)]
    return torch.cat(rows), torch.tensor(batch_sizes, device="cpu")


def _pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: int
) -> tuple[Tensor, Tensor]:
    sizes = shared_integers(batch_sizes, "batch_sizes")
    if 0 < total_length < len(sizes):
        raise RuntimeError(f"total_length is {total_length}, but a sequence has {len(sizes)} steps")
    runs = runs_of(sizes)
    if total_length > len(sizes):
        runs.append((total_length - len(sizes), 0))
    features = (0, 0) * (data.dim() - 1)
    pieces = data.split([steps * batch for steps, batch in runs])
    padded = torch.cat(
        [
            F.pad(piece.unflatten(0, run), (*features, 0, sizes[0] - run[1]), value=padding_value)
            for piece, run in zip(pieces, runs, strict=True)
        ]
    )
    lengths = torch.tensor(_lengths_or_batch_sizes(sizes), device="cpu")
    return padded.transpose(0, 1) if batch_first else padded, lengths


def _pack_backward(
    grad: Tensor, input_size: list[int], batch_sizes: Tensor, batch_first: bool
) -> Tensor:
    return _pad(grad, batch_sizes, batch_first, 0, input_size[batch_first])[0]


RULES = {
    aten._pack_padded_sequence_backward.default: intercept(_pack_backward),
    aten._pack_padded_sequence.default: intercept(_pack),
    aten._pad_packed_sequence.default: intercept(_pad),
}
