"""What the tests must know about the parts of torch that some of its versions lack."""

import pytest
from torch._higher_order_ops import utils

from batchrules._core.versions import VERSION

HAS_LANCZOS = VERSION >= (2, 12)
HAS_LINEAR_CROSS_ENTROPY = VERSION >= (2, 13)
# A checkpoint starts with a Function that vmap refuses, before it sets its hooks.
CHECKPOINT_STARTS_WITH_FUNCTION = VERSION < (2, 12)
# Stock can trace a `diagonal_backward` that broadcasts its gradient, with symbolic shapes.
TRACES_BROADCAST_DIAGONAL = VERSION >= (2, 13)
# Stock loops over `repeat_interleave` of batched counts. Later it needs `output_size`.
LOOPS_OVER_REPEAT_INTERLEAVE = VERSION < (2, 14)

needs_torchscript = pytest.mark.skipif(
    VERSION >= (2, 16), reason="this torch has no jit.script or jit.trace"
)
needs_hop_compile_step = pytest.mark.skipif(
    not hasattr(utils, "_hop_compile_and_call"),
    reason="this torch's cond always compiles, and grad refuses that",
)
