"""The Python side of forced alignment. The op and its CPU kernel are in csrc/ops/alignment."""

from batchrules._ops.alignment import backends  # noqa: F401 (registers their kernels)
from batchrules._ops.alignment.align import forced_align

__all__ = ["forced_align"]
