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

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from batchrules._core import autograd

_Place = tuple[int, str]  # the id of one of a module's dicts, and a name in it
_Slots = dict[_Place, tuple[Any, Tensor]]  # that dict, and a tensor that it held under that name


class ModuleCalls:
    """Notes which tensors each call of a module had, in a `with` block."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._running: list[tuple[nn.Module, _Slots]] = []  # the outermost first
        self._calls: list[_Slots] = []
        # Each time that a call starts or resumes: the number of its next autograd node.
        self._timeline: list[tuple[int, _Slots]] = []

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

    def _is_watching(self) -> bool:
        """A compiled graph needs no help: it holds its own parameters."""
        return not torch.compiler.is_dynamo_compiling() and threading.get_ident() == self._thread

    def _before(self, module: nn.Module, args: Any) -> None:
        if self._is_watching():
            self._running.append((module, {}))
            self._mark()

    def _after(self, module: nn.Module, args: Any, result: Any) -> None:
        if self._is_watching() and self._running and self._running[-1][0] is module:
            _, slots = self._running.pop()
            slots.update(_slots_of(module, with_attributes=not self._running))
            self._calls.append(slots)
            if self._running:
                self._mark()

    def _mark(self) -> None:
        # The node of a reentrant checkpoint is made just before its contents run.
        number = autograd.next_node_number() - autograd.in_custom_function()
        self._timeline.append((number, self._running[-1][1]))

    def tensors(self) -> list[Tensor]:
        return list({id(x): x for slots in self._calls for _, x in slots.values()}.values())

    @contextlib.contextmanager
    def reinstated(self, nodes: list[Node]) -> Iterator[None]:
        """A block in which each of `nodes` finds the modules as they were when it was made."""
        first: _Slots = {}
        varying: set[_Place] = set()  # as where one module had two sets of parameters
        for slots in self._calls:
            for place, slot in slots.items():
                if first.setdefault(place, slot)[1] is not slot[1]:
                    varying.add(place)
        present = {x: (owner, owner[x[1]]) for x, (owner, _) in first.items() if x[1] in owner}
        with contextlib.ExitStack() as stack:
            # Other threads may be using the modules, so put back only what was replaced.
            replaced = [x for x in present if x in varying or present[x][1] is not first[x][1]]
            stack.callback(_install, {place: present[place] for place in replaced})
            _install({place: first[place] for place in replaced})
            if varying := varying & present.keys():
                numbers = [number for number, _ in self._timeline]
                states = self._states({place: first[place] for place in varying})
                for node in nodes:
                    state = states[bisect.bisect(numbers, autograd.node_number(node))]
                    stack.enter_context(node.register_prehook(functools.partial(_install, state)))
            yield

    def _states(self, start: _Slots) -> list[_Slots]:
        """What the places of `start` held before the timeline, and after each of its entries."""
        states = [start]
        for _, slots in self._timeline:
            states.append(states[-1] | {x: slots[x] for x in slots.keys() & start.keys()})
        return states


def _slots_of(root: nn.Module, with_attributes: bool) -> _Slots:
    """`functional_call` can also replace a plain attribute, but those are slow to search."""
    slots: _Slots = {}
    modules, seen = [root], {root}
    for module in modules:
        for owner in module._parameters, module._buffers:
            for name, tensor in owner.items():
                if tensor is not None:
                    slots[id(owner), name] = owner, tensor
        for name, value in vars(module).items() if with_attributes else ():
            if isinstance(value, Tensor) and value.requires_grad:
                slots[id(vars(module)), name] = vars(module), value
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                modules.append(child)
    return slots


def _install(slots: _Slots, *gradients: Any) -> None:
    for (_, name), (owner, tensor) in slots.items():
        owner[name] = tensor
