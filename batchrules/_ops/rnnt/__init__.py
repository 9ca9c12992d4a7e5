"""The Python side of the transducer loss. The ops and their CPU kernels are in csrc/ops/rnnt."""

from batchrules._ops.rnnt import torch_ops
from batchrules._ops.rnnt.loss import RNNTLoss, rnnt_loss
from batchrules._ops.sequence import backends

_libraries = backends.register_default(torch_ops.KERNELS, "BATCHRULES_RNNT_TORCH_OPS")

# Pickled models name the class by this path.
RNNTLoss.__module__ = "batchrules"

__all__ = ["RNNTLoss", "rnnt_loss"]
