"""Makes checkpointing work with `functional_call`.

A checkpoint runs its part of the model again during the backward pass. By then `functional_call`
has put the module's own parameters back, and the gradient would silently be of those.
"""

import bisect
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch.autograd.graph import Node

from batchrules._core import autograd
from batchrules._core.swaps import Swap


@contextlib.contextmanager
def modules_rewound(swaps: list[Swap], nodes: list[Node]) -> Iterator[None]:
    """A block in which each of `nodes` finds the modules as they were when it was made."""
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
    handles = []
    try:
        for node in nodes if swaps else ():
            if not autograd.is_accumulator(node):
                count = bisect.bisect(numbers, autograd.node_number(node))
                handles.append(node.register_prehook(functools.partial(go_to, count)))
        yield
    finally:
        for handle in handles:
            handle.remove()
        go_to(len(swaps))
