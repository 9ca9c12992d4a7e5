"""Marks for the tests that use a part of torch which some of its versions lack."""

import pytest

from batchrules._core import versions

needs_torchscript = pytest.mark.skipif(
    not versions.HAS_TORCHSCRIPT, reason="this torch has no jit.script or jit.trace"
)
needs_hop_compile_step = pytest.mark.skipif(
    not versions.HAS_HOP_COMPILE_STEP,
    reason="this torch's cond always compiles, and grad refuses that",
)
