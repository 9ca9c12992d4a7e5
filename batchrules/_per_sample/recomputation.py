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

from torch.autograd.graph import Node

from batchrules._core import autograd
from batchrules._core.modules import Swap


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
    by_count = defaultdict(list)  # of the swaps before them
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
