"""The Python side of attention. csrc/ops/attention has our op, and chooses each call's kernel."""

import torch

# csrc/ops/attention/intercept.cpp calls this op.
_ops = torch.library.Library("_batchrules", "FRAGMENT")
_ops.define("is_exporting() -> bool")
_ops.impl("is_exporting", torch.compiler.is_exporting, "CPU")
