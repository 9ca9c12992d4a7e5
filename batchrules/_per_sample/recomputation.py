"""Makes checkpointing work with `functional_call`.

A checkpoint runs its part of the model again during the backward pass. By then `functional_call`
has put the module's own parameters back, and the gradient would silently be of those.
"""

import bisect
import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.autograd.graph import Node
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from batchrules._core import autograd

_Slots = list[tuple[dict[str, Any], str, Any]]  # a module's dict, a name in it, and a tensor


class ModuleCalls:
    """Notes which parameters and buffers each outermost call of a module had, in a `with` block."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._depth = 0
        self._first_nodes: list[int] = []  # the number of each call's first autograd node
        self._slots: list[_Slots] = []

    def __enter__(self) -> "ModuleCalls":
        self._hooks = (
            register_module_forward_pre_hook(self._before),
            register_module_forward_hook(self._after, always_call=True),
        )
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()
        del self._hooks

    def _before(self, module: nn.Module, args: Any) -> None:
        if threading.get_ident() == self._thread:
            if not self._depth:
                self._first_nodes.append(autograd.next_node_number())
            self._depth += 1

    def _after(self, module: nn.Module, args: Any, result: Any) -> None:
        if threading.get_ident() == self._thread and self._depth:
            self._depth -= 1
            if not self._depth:
                dicts = [x for each in module.modules() for x in (each._parameters, each._buffers)]
                self._slots.append([(x, *item) for x in dicts for item in x.items()])

    def tensors(self) -> list[Any]:
        return [tensor for slots in self._slots for _, _, tensor in slots if tensor is not None]

    @contextlib.contextmanager
    def reinstated(self, nodes: list[Node]) -> Iterator[None]:
        """A block in which each of `nodes` finds the modules as they were when it was made."""
        present = [
            (owner, name, owner[name])
            for slots in self._slots
            for owner, name, tensor in slots
            if owner.get(name, tensor) is not tensor
        ]
        if not present:
            yield
            return
        with contextlib.ExitStack() as stack:
            stack.callback(_install, present)
            for slots in self._slots:
                _install(slots)
            if len(self._slots) > 1:  # one module may have had two sets of parameters
                for node in nodes:
                    call = bisect.bisect(self._first_nodes, autograd.node_number(node)) - 1
                    if call >= 0:
                        hook = functools.partial(_install, self._slots[call])
                        stack.enter_context(node.register_prehook(hook))
            yield


def _install(slots: _Slots, *_: Any) -> None:
    for owner, name, tensor in slots:
        owner[name] = tensor
