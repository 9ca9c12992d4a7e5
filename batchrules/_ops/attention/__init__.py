"""The Python side of attention. Our op and its derivatives are in csrc/ops/attention.

`sdpa` checks a call and chooses among the backends: `cpu`, `cuda` and `torch_ops`.
"""
