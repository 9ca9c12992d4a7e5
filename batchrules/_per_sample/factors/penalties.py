"""Uses of a weight that lead to a number and read no example, as in `w.square().sum()`.

That number has one gradient for all examples. Each example's loss only multiplies it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from batchrules._core import autograd, transforms
from batchrules._per_sample.factors.places import whole
from batchrules._per_sample.factors.terms import Penalty, Shared
from batchrules._per_sample.factors.uses import Use


def penalty(
    view: Node, number: int, first: Node, weight: Tensor, next_of: Callable[[Node], Node | None]
) -> Use | None:
    """Follows the ops from `first` to a 0-d result, and runs their backward once.

    Args:
        view: Its result with this `number` is all of the weight, in order, and `first` reads it.
        next_of: Gives the one node that uses a node's result, or None if there are others.
    """
    chain = [first]
    while True:
        node = chain[-1]
        if autograd.result_count(node) != 1 or autograd.result_dtype(node).is_complex:
            return None
        if any(map(_is_batched, autograd.all_saved(node))):
            return None
        if not autograd.result_shape(node):
            break
        if (later := next_of(node)) is None:
            return None
        chain.append(later)
    grad = torch.ones((), dtype=autograd.result_dtype(node), device=weight.device)
    edges = [(view, number), *((x, 0) for x in chain[:-1])]
    for user, edge in zip(reversed(chain), reversed(edges), strict=True):
        if (found := _backward_through(user, edge, grad)) is None:
            return None
        grad = found
    flat = whole((weight.numel(),))
    direction = Shared(grad.to(weight.device, weight.dtype).reshape(-1))
    return Use(node, (), 1, 0, 0, lambda multiple: Penalty(flat, direction, multiple.reshape(1)))


def _backward_through(node: Any, edge: tuple[Node, int], grad: Tensor) -> Tensor | None:
    """Returns the gradient at `edge`, as the engine would, unless it differs between examples."""
    results = node(grad)
    pairs = zip(node.next_functions, results if type(results) is tuple else [results], strict=True)
    parts = [part for each, part in pairs if each == edge]
    if any(x is None or x.layout != torch.strided or _is_batched(x) for x in parts):
        return None
    total = sum(parts[1:], parts[0]).sum_to_size(autograd.result_shape(*edge))
    return autograd.plain(total).to(autograd.result_dtype(*edge))


def _is_batched(tensor: Tensor) -> bool:
    return bool(transforms.batch_levels(autograd.plain(tensor)))
