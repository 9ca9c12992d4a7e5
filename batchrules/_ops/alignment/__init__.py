"""The Python side of forced alignment. The op and its CPU kernel are in csrc/ops/alignment."""

from batchrules._ops.alignment import torch_ops
from batchrules._ops.alignment.align import forced_align
from batchrules._ops.sequence import backends

_libraries = backends.register_default(torch_ops.KERNELS, "BATCHRULES_ALIGNMENT_TORCH_OPS")

__all__ = ["forced_align"]
