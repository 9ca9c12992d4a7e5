"""The arguments that the public functions on batches of utterances have in common.

TorchScript compiles `moved` and `copied`. A scripted caller skips the others, as it has tensors.
"""

import reprlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    Lengths = Tensor | Sequence[int] | int
else:  # TorchScript takes only tensors, as it does for nn.CTCLoss
    Lengths = Tensor


def check_tensors(op: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, not {type(value).__name__}")


def as_tensor(op: str, name: str, lengths: Lengths, device: torch.device) -> Tensor:
    """Turns numbers into a tensor on the CPU. The op checks its shape, dtype and values."""
    if isinstance(lengths, Tensor):
        return lengths
    if isinstance(lengths, list | tuple):
        if not lengths:
            return torch.zeros(0, dtype=torch.long, device=device)
        if any(isinstance(length, Tensor) for length in lengths):  # vmap may be batching them
            each = [moved(as_tensor(op, name, length, device), device) for length in lengths]
            return torch.stack([length.reshape(()) for length in each])
    try:
        return torch.tensor(lengths, device="cpu")
    except (RuntimeError, TypeError, ValueError) as error:
        given = reprlib.repr(lengths)
        raise TypeError(f"{op}: {name} must be a tensor or ints, not {given}") from error


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.is_cpu and device.type == "cuda":
        # This does not wait for the GPU. A clone is not pinned, so CUDA has read it on return.
        return tensor.clone().to(device, non_blocking=True)
    return tensor.to(device)


def copied(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies labels or lengths for the backward pass, so that the caller may refill its own."""
    if tensor.is_floating_point() and tensor.numel() == 0:  # as torch.tensor([]) is
        return tensor.to(device, torch.long)
    # Copying a huge expanded tensor could fill the memory before the op has refused its size.
    is_huge = tensor.layout == torch.strided and 0 in tensor.stride() and tensor.numel() > 1 << 24
    return tensor.to(device, copy=not is_huge)
