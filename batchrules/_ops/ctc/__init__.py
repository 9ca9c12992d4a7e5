"""The Python side of CTC. The ops and their CPU kernels are in csrc/ops/ctc."""

from batchrules._ops.ctc import devices  # noqa: F401 (registers its kernels)
from batchrules._ops.ctc.loss import CTCLoss, ctc_loss

__all__ = ["CTCLoss", "ctc_loss"]
