"""The check that every batch rule for an in-place op makes."""

from collections.abc import Sequence

from torch._ops import OpOverload

from batchrules._core.plumbing import Batched
from batchrules._core.versions import is_in_place


def check_writable(op: OpOverload, tensors: Sequence[Batched]) -> None:
    """An in-place op cannot write a batch of results to a tensor that the examples share."""
    if tensors[0].bdim is None and is_in_place(op):
        raise RuntimeError(
            f"vmap: {op.name()} would write in-place to a tensor that is not batched, but another "
            "of its arguments is. Use the out-of-place op, or batch the tensor that it writes to."
        )
