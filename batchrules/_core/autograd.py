"""Records a graph, reads its nodes and runs it backward, through autograd's private parts."""

import contextlib
import ctypes
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.eager_transforms import (
    _wrap_all_tensors,
    enable_inplace_requires_grad,
    grad_increment_nesting,
)
from torch._functorch.vmap import doesnt_support_saved_tensors_hooks
from torch.autograd.graph import Node

from batchrules._core import native

_C: Any = torch._C  # its stubs lack some of the names used here

next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr


def on_this_thread() -> contextlib.AbstractContextManager[Any]:
    """Keeps a block's backward passes on this thread, whose state a GPU's thread would not see.

    `torch.inference_mode(False)` undoes it.
    """
    return torch.autograd.set_multithreading_enabled(False)


@contextlib.contextmanager
def out_of_inference_mode() -> Iterator[None]:
    """Leaves inference mode for a block, but keeps the two settings that this would turn on."""
    recording, threaded = torch.is_grad_enabled(), _C._is_multithreading_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(recording),
        torch.autograd.set_multithreading_enabled(threaded),
    ):
        yield


def saved_tensors_are_hooked() -> bool:
    """Returns True under checkpointing, both in the first pass and in the one that repeats it."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def may_be_recomputed() -> bool:
    """Returns whether a checkpoint of either kind, or a custom Function, may run this twice."""
    in_function = not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return in_function or _C._current_graph_task_id() != -1 or saved_tensors_are_hooked()


class refusing_checkpoints:
    """In this block a checkpoint raises, since its second pass would run outside vmap."""

    def __enter__(self) -> None:
        allowed = _C._autograd._saved_tensors_hooks_is_enabled()
        self._switches = allowed and not saved_tensors_are_hooked()
        if self._switches:
            message = "checkpointing and other saved tensor hooks cannot be batched"
            _C._autograd._saved_tensors_hooks_disable(message)

    def __exit__(self, *_: object) -> None:
        if self._switches:
            _C._autograd._saved_tensors_hooks_enable()


def gradients(
    loss: Tensor, wanted: Sequence[Any], retain_graph: bool, create_graph: bool = False
) -> list[Tensor | None]:
    """Returns the gradient at each of these tensors or edges, or None if the loss ignores it."""
    if not loss.requires_grad:
        return [None] * len(wanted)
    # Compiled autograd cannot trace a batch. It is off unless someone has imported it.
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    with compiler._disable() if compiler else contextlib.nullcontext():
        grads = torch.autograd.grad(
            loss, wanted, retain_graph=retain_graph, create_graph=create_graph, allow_unused=True
        )
    return list(grads)


def nodes_behind(tensor: Tensor) -> list[Node]:
    """Lists every node of the graph that ends in `tensor`."""
    nodes: list[Any] = [] if tensor.grad_fn is None else [tensor.grad_fn]
    seen = {None, *nodes}
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


def node_number(node: Node) -> int:
    """Nodes are numbered in the order in which their thread made them."""
    return node._sequence_nr()


def is_custom(node: Node) -> bool:
    """Returns whether the node is the backward of an `autograd.Function` written in Python."""
    return isinstance(node, _C._FunctionBase)


def is_accumulator(node: Node) -> bool:
    """Returns whether the node adds to the `.grad` of a leaf, which is its `variable`."""
    return isinstance(node, _C._functions.AccumulateGrad)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


# A tensor's version goes up with each edit in place.
version: Callable[[Tensor], int] = operator.attrgetter("_version")


@doesnt_support_saved_tensors_hooks
def recorded(
    loss_fn: Callable[..., Any], params: list[Tensor], example: tuple[Any, ...]
) -> tuple[Tensor, list[Tensor], Any]:
    """Runs `loss_fn(leaves, example)` as `torch.func.vjp` would. Returns `(loss, leaves, aux)`.

    `gradients` works on the loss and the leaves, under vmap too. They and all that the graph has
    saved are wrappers of a `grad` that has ended, so pass them through `unwrapped` or `plain`.
    """
    wrap = _C._functorch._wrap_for_grad
    with grad_increment_nesting() as level, torch.enable_grad():
        with enable_inplace_requires_grad(True):
            leaves = [wrap(param, level).requires_grad_() for param in params]
        each = (
            wrap(x, level) if type(x) is Tensor else _wrap_all_tensors(x, level) for x in example
        )
        loss, aux = loss_fn(leaves, tuple(each))
    return loss, leaves, aux


# Takes a tensor out of the graph of `recorded`. Enclosing transforms still differentiate it.
unwrapped: Callable[[Tensor], Tensor] = _C._functorch.unwrap_if_dead


def plain(tensor: Tensor) -> Tensor:
    """Takes a tensor out of the graph of `recorded`, and detaches it from any other."""
    return unwrapped(tensor).detach()


def saved(node: Node, name: str) -> Any:
    """Returns what the node keeps for its backward, under the name that its formula uses."""
    return _signed(getattr(node, f"_saved_{name}"))


def _signed(value: Any) -> Any:
    """Torch hands over a negative integer as an unsigned one."""
    if type(value) is tuple:
        return tuple(map(_signed, value))
    return value - (1 << 64) if type(value) is int and value >> 63 == 1 else value


def all_saved(node: Node) -> list[Tensor]:
    """Lists every tensor that one of torch's own nodes keeps for its backward."""
    values = [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]
    flat = (x for value in values for x in (value if type(value) is tuple else (value,)))
    return [x for x in flat if isinstance(x, Tensor)]


def result_count(node: Node) -> int:
    return len(node._input_metadata)


def result_shape(node: Node, number: int = 0) -> tuple[int, ...]:
    """Returns the shape of the result with this number of the op that made the node."""
    return tuple(node._input_metadata[number].shape)


def result_dtype(node: Node, number: int = 0) -> torch.dtype:
    return node._input_metadata[number].dtype


def isolate_hooks(tensor: Tensor) -> set[int]:
    """Returns the numbers of the nodes behind `tensor` that have hooks.

    From now on those hooks get copies of their gradients, so an edit in place reaches no factor.
    """
    numbers: set[int] = set()
    _isolate_hooks(tensor._cdata, _Listener(numbers.add))
    return numbers


_Listener = ctypes.PYFUNCTYPE(None, ctypes.c_uint64)
_isolate_hooks = native.function("isolate_hooks", None, ctypes.c_void_p, _Listener)
