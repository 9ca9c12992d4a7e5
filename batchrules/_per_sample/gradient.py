"""One example's gradient: by `torch.func`, which vmap can batch, or by ordinary autograd."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils import _pytree as pytree

from batchrules._control_flow.arguments import has_own_functions
from batchrules._control_flow.attempts import Attempt
from batchrules._control_flow.state.keeper import Keeper, running
from batchrules._core import autograd, chains, transforms
from batchrules._core.modules import Swap
from batchrules._per_sample.factors.graph import Graph
from batchrules._per_sample.inputs import Params, describe, leaf_name
from batchrules._per_sample.recomputation import modules_rewound

# A gradient for each parameter, the loss and the aux. After `keep_factors`, a gradient may also be
# a list of terms, or None for zeros.
Outcome = tuple[list[Any], Tensor, Any]

# With no chunk_size, gradients that have no factors may take so much for all examples at once, or
# half as much as the parameters if that is more.
FORMED_BYTES = 24 << 20


def is_differentiated() -> bool:
    """Whether an enclosing transform or gradient function takes a derivative of this code."""
    return transforms.is_differentiated() or any(x.differentiates for x in running.keepers)


class Gradient:
    """Computes one example's gradient."""

    def __init__(
        self,
        name: str,
        loss_fn: Callable[..., Any],
        has_aux: bool,
        params: Params,
        keeper: Keeper,
        is_differentiated: bool,
    ) -> None:
        self._name, self._loss_fn, self._has_aux, self._params = name, loss_fn, has_aux, params
        self.params_were_read = False
        self._keeper, self._is_differentiated = keeper, is_differentiated
        self._leaves: list[Tensor] = []
        self._origins: list[Tensor] = []  # the memory that each leaf was given
        self._params_have_subclasses = any(map(has_own_functions, params.leaves))
        self._keeps_factors = self._limits_memory = False

    def keep_factors(self, limit_memory: bool) -> None:
        self._keeps_factors, self._limits_memory = True, limit_memory

    def batched(self, attempt: Attempt, example: tuple[Any, ...]) -> Outcome:
        if not self._keeps_factors:
            return self._transformed(example)
        loss, leaves, aux = autograd.recorded(self._loss_of, self._params.leaves, example)
        graph = Graph(loss, leaves, attempt.size)
        attempt.limit(self._most_at_once(graph, attempt.size) if self._limits_memory else None)
        grads = graph.backward(retain_graph=False)
        aux = pytree.tree_map(autograd.plain, aux) if self._has_aux else aux
        return grads, autograd.plain(loss), aux

    def _most_at_once(self, graph: Graph, examples: int) -> int | None:
        # Below this many elements, a computed weight's gradients fit whatever their dtype.
        least = FORMED_BYTES // (torch.float64.itemsize * max(examples, 1))
        bytes_each = max(graph.unfactorable_bytes, graph.computed_weight_bytes(least))
        if not bytes_each:
            return None
        allowed = max(
            FORMED_BYTES, sum(leaf.numel() * leaf.itemsize for leaf in self._params.leaves) // 2
        )
        return max(allowed // bytes_each, 2)

    def _transformed(self, example: tuple[Any, ...]) -> Outcome:
        loss, grads, aux = autograd.value_and_grad(self._loss_of, self._params.leaves, *example)
        if self._has_aux and not self._is_differentiated:  # it may hold a parameter as it is
            aux = pytree.tree_map(Tensor.detach, aux)
        return grads, loss, aux

    def _loss_of(self, leaves: list[Tensor], *example: Any) -> tuple[Tensor, Any]:
        loss, aux = self._loss(leaves, example)
        self.params_were_read |= transforms.depends_on_inputs(loss)
        return loss, aux

    def looped(self, rebuild: Callable[[Sequence[Tensor]], Any], tensors: list[Tensor]) -> Outcome:
        """`rebuild` makes the example's tuple of arguments from its tensors."""
        has_subclasses = self._params_have_subclasses or any(map(has_own_functions, tensors))
        if self._is_differentiated or transforms.is_transformed():
            if has_subclasses:
                raise TypeError(
                    f"{self._name}: inside another transform, a subclass of Tensor in params or "
                    "the batch would lose its __torch_function__. Make it inside loss_fn."
                )
            return self._transformed(rebuild(tensors))
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            autograd.on_this_thread(),
            chains.looped_example(),
        ):
            self._renew_leaves()
            leaves, record = self._leaves, self._keeper.record
            assert record is not None
            loss, aux = self._loss(leaves, rebuild(list(map(_cut_off, tensors))))
            found: list[Any]
            if self._keeps_factors and not (record.may_be_recomputed or has_own_functions(loss)):
                with torch.no_grad():
                    found = Graph(loss, leaves, examples=1).backward(retain_graph=True)
            else:
                swaps = self._keeper.swaps.copy() if record.may_be_recomputed else None
                found = _backward(loss, leaves, swaps)
            if self._keeper.has_written:
                self._pass_on_assignments()
        self.params_were_read |= any(grad is not None for grad in found)
        grads = [_ordinary(x) if isinstance(x, Tensor) else x for x in found]
        if not self._keeps_factors:
            pairs = zip(leaves, grads, strict=True)
            grads = [
                torch.zeros_like(_ordinary(leaf)) if grad is None else grad for leaf, grad in pairs
            ]
        aux = pytree.tree_map(Tensor.detach, aux) if self._has_aux else aux
        return grads, _ordinary(loss.detach()), aux

    def _renew_leaves(self) -> None:
        """Reuses the leaves unless one has a hook, as autocast keeps a copy of each new leaf."""
        if not self._leaves or any(map(autograd.has_gradient_hooks, self._leaves)):
            self._leaves = [_new_leaf(param) for param in self._params.leaves]
            self._origins = [leaf.data for leaf in self._leaves]

    def _pass_on_assignments(self) -> None:
        """After `leaf.data = x`, it is the parameter that should hold `x`."""
        for param, leaf, origin in zip(
            self._params.leaves, self._leaves, self._origins, strict=True
        ):
            if leaf.layout == torch.strided and not transforms.is_same_view(leaf, origin):
                param.data, leaf.data, self._leaves = leaf.data, origin, []

    def _loss(self, leaves: list[Tensor], example: tuple[Any, ...]) -> tuple[Tensor, Any]:
        for leaf, param in zip(leaves, self._params.leaves, strict=True):
            if type(param) in (Tensor, Parameter):  # a model may keep state on its weights
                leaf.__dict__ = param.__dict__
        loss, aux = self._loss_fn(self._params.like(leaves), *example), ()
        if self._has_aux:
            loss, aux = self._checked_pair(loss)
            if self._keeper.has_written:  # it may hold a buffer, whose edits will be undone
                aux = pytree.tree_map(Tensor.clone, aux)
        if not (isinstance(loss, Tensor) and loss.dim() == 0 and loss.is_floating_point()):
            is_pair = isinstance(loss, tuple) and len(loss) == 2 and not self._has_aux
            advice = " To return (loss, aux), pass has_aux=True." if is_pair else ""
            raise ValueError(
                f"{self._name}: loss_fn must return one example's loss as a 0-d floating-point "
                f"tensor, but its result is {describe(loss)}.{advice}"
            )
        return loss, aux

    def _checked_pair(self, result: Any) -> tuple[Any, Any]:
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ValueError(
                f"{self._name}: with has_aux=True, loss_fn must return a tuple (loss, aux), but "
                f"its result is {describe(result)}."
            )
        for place, leaf in enumerate(pytree.tree_leaves(result[1])):
            if not isinstance(leaf, Tensor):
                raise TypeError(
                    f"{self._name}: {leaf_name('aux', result[1], place)} is {describe(leaf)}, but "
                    "aux may hold only tensors."
                )
        return result


def _new_leaf(param: Tensor) -> Tensor:
    """Autocast casts a leaf once for all its uses, whose gradients then add up in half precision.

    In a batch it casts for each use, as it does for a view. So a bias is made a view. A weight's
    factors are the same either way.
    """
    leaf = _cut_off(param)
    if type(leaf) is Tensor and leaf.dim() < 2 and leaf.layout == torch.strided:
        leaf = leaf.detach().view(leaf.shape)
    return leaf.requires_grad_()


def _cut_off(tensor: Tensor) -> Tensor:
    """A leaf with the same values, which autograd may save."""
    leaf = tensor.clone() if tensor.is_inference() else tensor
    leaf = leaf.detach().requires_grad_(tensor.requires_grad)
    if type(leaf) is type(tensor) is not Tensor:
        leaf.__dict__ = {**vars(tensor), **vars(leaf)}
    return leaf


def _ordinary(tensor: Tensor) -> Tensor:
    """Dense, and of no subclass that could change our arithmetic."""
    tensor = tensor.as_subclass(Tensor) if has_own_functions(tensor) else tensor
    return tensor.to_dense() if tensor.is_sparse else tensor


def _backward(
    loss: Tensor, leaves: list[Tensor], swapped: list[Swap] | None
) -> list[Tensor | None]:
    """`swapped` is None if no part of the model will run again.

    The graph is retained, as `loss_fn` may close over a part of it that other examples need.
    """
    if not loss.requires_grad:
        return [None] * len(leaves)
    plainly = functools.partial(torch.autograd.grad, retain_graph=True, allow_unused=True)
    if swapped is None:
        return list(plainly(loss, leaves))
    nodes = autograd.nodes_behind(loss)
    with modules_rewound(swapped, nodes):
        if any(map(autograd.is_custom, nodes)):
            return _accumulate(loss, leaves, _within_reach(nodes, swapped))
        return list(plainly(loss, leaves))


def _within_reach(nodes: list[Any], swapped: list[Swap]) -> list[Tensor]:
    """The leaves of the graph, and the modules' tensors, which a reentrant checkpoint hides."""
    tensors = [node.variable for node in nodes if autograd.is_accumulator(node)]
    for module in {swap.module for swap in swapped}:
        tensors += module.parameters()
    return tensors + [x for swap in swapped for x in swap.new.values() if isinstance(x, Tensor)]


def _accumulate(loss: Tensor, leaves: list[Tensor], others: list[Tensor]) -> list[Tensor | None]:
    """A reentrant checkpoint, or a reversible layer, gives its weights' gradients only in `.grad`.

    That of `others` is left as it was.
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
