"""The dtypes of recurrent layers under autocast.

The autocast stage cannot serve these ops, which have no autocast kernel. Stock's dtypes come from
the ops that it takes a layer apart into, and so depend on the cell and on the device.
"""

import torch
from torch import Tensor

from batchrules._ops.rnn.cells import State


def compute_dtype(input: Tensor) -> torch.dtype | None:
    """The dtype that autocast narrows a layer to, or None if it leaves this input alone."""
    device = input.device.type
    enabled = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    if not enabled or not input.is_floating_point() or input.dtype == torch.float64:
        return None
    # cuDNN's layers have an autocast kernel of their own, which ignores the dtype that was set.
    return torch.float16 if _stock_uses_cudnn(input) else torch.get_autocast_dtype(device)


def _stock_uses_cudnn(input: Tensor) -> bool:
    cudnn = torch.backends.cudnn
    if not (input.is_cuda and cudnn.is_available() and cudnn.enabled and input.numel()):
        return False
    if input.dtype != torch.bfloat16:
        return True
    return (cudnn.version() or 0) >= 91300 and torch.cuda.get_device_capability(input.device)[
        0
    ] >= 8


def result_dtypes(
    cell: str, hx: State, low: torch.dtype, projected: bool, ragged: bool
) -> list[torch.dtype]:
    """The dtypes that stock gives the output, h and c.

    oneDNN and cuDNN return `low`. Stock's own LSTM and GRU cells promote it with the state's dtype.
    """
    mkldnn = torch.backends.mkldnn
    onednn = (
        cell == "lstm" and not (projected or ragged) and mkldnn.is_available() and mkldnn.enabled
    )
    if onednn or not hx[0].is_cpu or cell.startswith("rnn"):
        return [low] * 3
    carried = torch.promote_types(hx[-1].dtype, low)
    return [low if projected else carried] * 2 + [carried]
