"""The backward pass: under vmap for a group of examples, or by ordinary autograd for one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils import _pytree as pytree

from batchrules import _audit
from batchrules._control_flow.arguments import Rows, has_own_functions
from batchrules._control_flow.attempts import Attempt
from batchrules._control_flow.state.keeper import Keeper
from batchrules._core import autograd, chains, overrides, storages, transforms
from batchrules._core.modules import Swap
from batchrules._per_sample.factors.factored import Factored
from batchrules._per_sample.factors.graph import Graph
from batchrules._per_sample.factors.terms import with_tensors
from batchrules._per_sample.gradients import Formed, Grad, Gradients
from batchrules._per_sample.inputs import Params, describe, leaf_name
from batchrules._per_sample.recomputation import modules_rewound

Outcome = tuple[Gradients, Tensor, Any]  # with the loss, and the aux or None


class Backward:
    """Runs the loss and its backward pass, for a group of examples or for one alone.

    Args:
        is_differentiated: Whether the caller takes a derivative of the gradients.
        keeps_factors: Whether a gradient may stay factors, or be left out if it is zero.
        limits_memory: Whether to ask for a smaller group if formed gradients are large.
    """

    def __init__(
        self,
        name: str,
        loss_fn: Callable[..., Any],
        params: Params,
        keeper: Keeper,
        *,
        has_aux: bool,
        is_differentiated: bool,
        keeps_factors: bool,
        limits_memory: bool,
    ) -> None:
        self._name, self._loss_fn, self._has_aux, self._params = name, loss_fn, has_aux, params
        self._keeper, self._is_differentiated = keeper, is_differentiated
        self._keeps_factors, self._limits_memory = keeps_factors, limits_memory
        self.params_were_read = False
        self._leaves: list[Tensor] = []
        self._origins: list[Tensor] = []  # the memory that each leaf was given

    def batched(self, attempt: Attempt, example: tuple[Any, ...]) -> Outcome:
        """Runs under vmap. The gradients come out of it, with the examples in dim 0."""
        found: list[Any]
        if self._keeps_factors:
            loss, leaves, aux = autograd.recorded(self._loss_of, self._params.leaves, example)
            graph = Graph(loss, leaves, attempt.size)
            attempt.limit(graph.most_at_once() if self._limits_memory else None)
            for position, node in graph.obstacles.items() if _audit.is_open() else ():
                _audit.note_formed(self._params.name(position), node)
            found, loss = graph.backward(retain_graph=False), autograd.plain(loss)
            aux = pytree.tree_map(autograd.plain, aux) if self._has_aux else None
        else:
            found, loss, aux = self._transformed(example)
        return self._gradients(found, attempt.rows, lambda x: attempt.unwrap(x).front()), loss, aux

    def looped(self, rebuild: Callable[[Sequence[Tensor]], Any], tensors: list[Tensor]) -> Outcome:
        """`rebuild` makes the example's tuple of arguments from its tensors."""
        if not (self._is_differentiated or transforms.is_transformed()):
            found, loss, aux = self._by_autograd(rebuild, tensors)
        elif any(map(has_own_functions, (*self._params.leaves, *tensors))):
            raise TypeError(
                f"{self._name}: inside another transform, a subclass of Tensor in params or "
                "the batch would lose its __torch_function__. Make it inside loss_fn."
            )
        else:
            found, loss, aux = self._transformed(rebuild(tensors))
        return self._gradients(found, [0], lambda x: x.unsqueeze(0)), loss, aux

    def _gradients(
        self, found: list[Any], rows: Rows, with_examples: Callable[[Tensor], Tensor]
    ) -> Gradients:
        """`found` holds, for each parameter, its gradient, a list of terms, or None for zeros."""
        present: dict[int, Grad] = {}
        dtype = self._params.dtype
        for i, grad in enumerate(found):
            if isinstance(grad, list):
                terms = [with_tensors(term, with_examples) for term in grad]
                present[i] = Factored(self._params.leaves[i], terms, len(rows), dtype)
            elif grad is not None:
                present[i] = Formed(with_examples(grad), dtype)
        return Gradients(rows, present)

    def _transformed(self, example: tuple[Any, ...]) -> tuple[list[Any], Tensor, Any]:
        loss, grads, aux = autograd.value_and_grad(self._loss_of, self._params.leaves, *example)
        if self._has_aux and not self._is_differentiated:  # it may hold a parameter as it is
            aux = pytree.tree_map(Tensor.detach, aux)
        return grads, loss, aux if self._has_aux else None

    def _loss_of(self, leaves: list[Tensor], *example: Any) -> tuple[Tensor, Any]:
        loss, aux = self._loss(leaves, example)
        self.params_were_read |= transforms.depends_on_inputs(loss)
        return loss, aux

    def _by_autograd(
        self, rebuild: Callable[[Sequence[Tensor]], Any], tensors: list[Tensor]
    ) -> tuple[list[Any], Tensor, Any]:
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
            has_subclasses = any(map(has_own_functions, (loss, *leaves)))
            found: list[Any]
            if self._keeps_factors and not (record.may_be_recomputed or has_subclasses):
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
        aux = pytree.tree_map(Tensor.detach, aux) if self._has_aux else None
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
            if leaf.layout == torch.strided and not storages.is_same_view(leaf, origin):
                param.data, leaf.data, self._leaves = leaf.data, origin, []

    def _loss(self, leaves: list[Tensor], example: tuple[Any, ...]) -> tuple[Tensor, Any]:
        for leaf, param in zip(leaves, self._params.leaves, strict=True):
            _dress_as(leaf, param)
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


def _dress_as(leaf: Tensor, param: Tensor) -> None:
    """Gives it the parameter's attributes, in which a model may keep state, and its subclass."""
    cls = type(param)
    if cls in (Tensor, Parameter):
        leaf.__dict__ = param.__dict__
    elif Parameter in cls.__mro__ and not overrides.overrides_ops(cls):
        leaf.__dict__, leaf.__class__ = param.__dict__, cls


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
