"""The Python side of recurrent layers. The `rnn_layer` op and its kernels are in csrc/ops/rnn.

`layers` takes a module apart into layers and directions, and runs each in the backend `fused`.
`cells` has the single steps, in ordinary ops.
"""
