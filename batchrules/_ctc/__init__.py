"""The Python side of CTC. The ops and their CPU kernels are in csrc/ctc."""

from batchrules._ctc import devices  # noqa: F401 (registers its kernels)
from batchrules._ctc.loss import CTCLoss, ctc_loss

__all__ = ["CTCLoss", "ctc_loss"]
