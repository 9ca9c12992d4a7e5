"""Catches the mistakes in a user's rule that would give a wrong result or an obscure error."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from batchrules._control_flow.generators import States
from batchrules._core import schemas, storages, transforms
from batchrules._core.plumbing import Batched, Entry, decompose, intercept
from batchrules._core.versions import is_in_place
from batchrules.fallbacks._generic import fold_into_dim0, pointwise
from batchrules.fallbacks._in_place import check_writable


def check_fits(op: OpOverload, rule: Entry) -> None:
    """Raises if the op's schema shows that this kind of rule cannot work for it."""
    function = rule.fn if isinstance(rule, decompose | intercept) else rule
    if not callable(function):
        raise TypeError(f"rule must be a function, decompose(fn) or intercept(fn), not {rule!r}")
    types = schemas.argument_types(op)
    if not isinstance(rule, intercept) and not any("Tensor" in each for each in types):
        raise ValueError(
            f"{op.name()} takes no tensor, so vmap never batches it. Give it intercept(fn)."
        )
    if rule in (pointwise, fold_into_dim0) and any("List" in x and "Tensor" in x for x in types):
        raise ValueError(
            f"{op.name()} takes a list of tensors, which {function.__name__} does not handle. "
            "Give it a function, which gets a list of Batched."
        )


def checked(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a batch rule in checks of its results."""

    def run(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Batched)]
        check_writable(op, tensors)
        result = rule(op, *args, **kwargs)
        if result is NotImplemented:
            return result
        if problem := _problem(op, result, tensors[0]):
            raise RuntimeError(f"The batch rule for {op.name()} {problem}.")
        return result

    return run


def _problem(op: OpOverload, result: Any, first: Batched) -> str | None:
    if is_in_place(op):  # the caller gets its own argument back, whatever is returned
        value = result.value if isinstance(result, Batched) else result
        if isinstance(value, Tensor) and not _share_memory(value, first.value):
            return "returned a new tensor, but must write to its first argument and return that"
        return None
    types = schemas.result_types(op)
    if result is None and types == ["Tensor"]:
        return "returned None. To decline a call, return NotImplemented"
    count = len(result) if isinstance(result, tuple | list) else 1
    if len(types) > 1 and count != len(types):
        return f"must return {len(types)} results, but returned {count}"
    for leaf in pytree.tree_leaves(result):
        value, bdim = (leaf.value, leaf.bdim) if isinstance(leaf, Batched) else (leaf, 0)
        if not isinstance(value, Tensor) or bdim is None:
            continue
        if not 0 <= bdim < value.dim() or value.shape[bdim] != first.batch_size:
            return (
                f"returned shape {tuple(value.shape)}, but dim {bdim} must be the batch, of size "
                f"{first.batch_size}. For a result that the examples share, return "
                "Batched(value, None)"
            )
    return None


@contextlib.contextmanager
def refusing_draws(op: OpOverload, tensors: Sequence[Tensor]) -> Iterator[None]:
    """Raises if a batch rule that runs before the transforms draws random numbers in the block.

    A trace has no generator to look at, so there it checks nothing.
    """
    states = None if transforms.is_traced() else States({x.device for x in tensors})
    if states:
        states.add(torch.default_generator)
    yield
    if states and states.torch_has_moved():
        raise RuntimeError(
            f"The batch rule for {op.name()} draws random numbers, which would follow neither "
            "vmap's randomness nor the op's derivative. Give the op decompose(fn) or intercept(fn)."
        )


def _share_memory(*tensors: Tensor) -> bool:
    return storages.share_memory(*(transforms.unwrap(each)[0] for each in tensors))
