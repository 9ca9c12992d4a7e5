"""Makes checkpointing work with `functional_call`.

A checkpoint runs its part of the model again during the backward pass. By then `functional_call`
has put the module's own parameters back, and the gradient would silently be of those.
"""

import bisect
import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from batchrules._core import autograd
from batchrules._core.modules import Swap


def gradients(loss: Tensor, leaves: list[Tensor], swaps: list[Swap]) -> list[Tensor | None]:
    """Runs a backward pass in which parts of the model may run again, and retains the graph.

    `swaps` lists what `functional_call` did to the modules during the forward pass.
    """
    nodes = autograd.nodes_behind(loss)
    with _modules_rewound(swaps, nodes):
        if any(map(autograd.is_custom, nodes)):
            return _accumulated(loss, leaves, _within_reach(nodes, swaps))
        return autograd.gradients(loss, leaves, retain_graph=True)


def _accumulated(loss: Tensor, leaves: list[Tensor], others: list[Tensor]) -> list[Tensor | None]:
    """A reentrant checkpoint, or a reversible layer, gives its weights' gradients only in `.grad`.

    The `.grad` of `others` is left as it was.
    """
    before = {x: x.grad for x in (*leaves, *others) if x.is_leaf and x.requires_grad}
    try:
        for tensor in before:
            tensor.grad = None
        loss.backward(retain_graph=True)
        return [leaf.grad for leaf in leaves]
    finally:
        for tensor, grad in before.items():
            tensor.grad = grad


def _within_reach(nodes: list[Any], swaps: list[Swap]) -> list[Tensor]:
    """Returns the graph's leaves, and the modules' tensors, which a reentrant checkpoint hides."""
    tensors = [node.variable for node in nodes if autograd.is_accumulator(node)]
    for module in {swap.module for swap in swaps}:
        tensors += module.parameters()
    return tensors + [x for swap in swaps for x in swap.new.values() if isinstance(x, Tensor)]


@contextlib.contextmanager
def _modules_rewound(swaps: list[Swap], nodes: list[Node]) -> Iterator[None]:
    """In this block each of `nodes` finds the modules as they were when it was made."""
    done = len(swaps)

    def go_to(count: int, *gradients: Any) -> None:
        nonlocal done
        while done > count:
            done -= 1
            swaps[done].undo()
        while done < count:
            swaps[done].redo()
            done += 1

    numbers = [swap.node_number for swap in swaps]
    by_count = defaultdict(list)  # The key is the number of swaps before the nodes.
    for node in nodes if swaps else ():
        if not autograd.is_accumulator(node):
            by_count[bisect.bisect(numbers, autograd.node_number(node))].append(node)
    # Most nodes come from one call of the model. Only the others need hooks, which take time.
    usual = max(by_count, key=lambda count: len(by_count[count]), default=done)
    handles = []
    try:
        go_to(usual)
        for count in by_count.keys() - {usual}:
            for node in by_count[count]:
                handles.append(node.register_prehook(functools.partial(go_to, count)))
                handles.append(node.register_hook(functools.partial(go_to, usual)))
        yield
    finally:
        for handle in handles:
            handle.remove()
        go_to(len(swaps))
