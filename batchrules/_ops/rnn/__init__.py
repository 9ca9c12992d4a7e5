"""The Python side of recurrent layers. The `rnn_layer` op and its kernels are in csrc/ops/rnn.

`layers` takes a module apart into layers and directions, and runs each as one such op.
On CUDA, `cudnn` gives that op a kernel. `cells` has the single steps, in ordinary ops.
"""

from batchrules._ops.rnn import cudnn, flat_weights  # noqa: F401 (each installs itself)
