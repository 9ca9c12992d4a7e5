"""The Python side of CTC. The ops and their CPU kernels are in csrc/ops/ctc."""

import importlib.util
import os
import sys

import torch

from batchrules._ops.ctc import logits, torch_ops
from batchrules._ops.ctc.loss import CTCLoss, ctc_loss
from batchrules._ops.sequence import backends


def triton_kernels() -> backends.Kernels:
    """Imports the Triton backend, which is slow to import and needs an optional package."""
    if torch.version.hip or importlib.util.find_spec("triton") is None:
        raise ImportError(
            "BATCHRULES_CTC_TRITON=1 needs Triton for NVIDIA GPUs, which torch's CUDA builds for "
            "Linux bring.\nInstall one of those, or unset the variable."
        )
    from batchrules._ops.ctc import triton_ops

    return triton_ops.KERNELS


_kernels: backends.Kernels = {**torch_ops.KERNELS, **logits.KERNELS}
_libraries = backends.register_default(_kernels, "BATCHRULES_CTC_NATIVE")
if os.environ.get("BATCHRULES_CTC_TRITON") == "1":
    _libraries.append(backends.register("CUDA", triton_kernels()))

# Pickled models name the class by this path.
CTCLoss.__module__ = "batchrules._ctc.loss"
sys.modules["batchrules._ctc"] = sys.modules[__name__]
sys.modules["batchrules._ctc.loss"] = sys.modules[f"{__name__}.loss"]

__all__ = ["CTCLoss", "ctc_loss"]
