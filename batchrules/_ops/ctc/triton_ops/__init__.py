"""The CTC backend for NVIDIA GPUs. Importing it imports Triton.

No op reads a value on the host, and none launches more kernels for longer input.

  ops.py         each op as a few launches
  batch.py       a call's tensors as the kernels take them
  launches.py    how a kernel is declared and launched
  recursion.py   the kernels that go through the frames in turn
  results.py     the kernels that take all frames at once
  utterances.py  how a kernel finds and checks its utterance
  weights.py     the arithmetic of the recursion
"""

from batchrules._ops.ctc.triton_ops.ops import KERNELS

__all__ = ["KERNELS"]
