"""The Python side of CTC. The ops and their CPU kernels are in csrc/ops/ctc."""

import sys

from batchrules._ops.ctc import backends, logits  # noqa: F401 (registers their kernels)
from batchrules._ops.ctc.loss import CTCLoss, ctc_loss

# Pickled models name the class by this path.
CTCLoss.__module__ = "batchrules._ctc.loss"
sys.modules["batchrules._ctc"] = sys.modules[__name__]
sys.modules["batchrules._ctc.loss"] = sys.modules[f"{__name__}.loss"]

__all__ = ["CTCLoss", "ctc_loss"]
