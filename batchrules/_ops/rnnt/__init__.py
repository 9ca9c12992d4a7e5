"""The Python side of the transducer loss. The ops and their CPU kernels are in csrc/ops/rnnt."""

from batchrules._ops.rnnt import backends  # noqa: F401 (registers their kernels)
from batchrules._ops.rnnt.loss import RNNTLoss, rnnt_loss

# Pickled models name the class by this path.
RNNTLoss.__module__ = "batchrules"

__all__ = ["RNNTLoss", "rnnt_loss"]
