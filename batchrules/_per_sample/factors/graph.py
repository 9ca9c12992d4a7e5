"""A backward pass that keeps the factors of large weights' gradients, and forms only the others.

It reads the graph that the forward pass has recorded, so the model runs exactly as it is. Asked for
the gradients of some ops' results and not for their weights', autograd skips the weights' products.

In half precision autograd rounds the gradient that it forms, while factors give it exactly. The
choice would then change an example's gradient, so it must not depend on how many examples there
are, or how far they are padded. There every weight keeps its factors, whatever that costs.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from batchrules._core import autograd, transforms
from batchrules._per_sample.factors.places import VIEWS, Place, whole
from batchrules._per_sample.factors.terms import Term
from batchrules._per_sample.factors.uses import NODES, USES, Use, kept_by_their_nodes

# Forming fewer elements than this, for all examples together, is quicker than the Python that
# handles one use's factors. From the CTC models of benchmarks/clipping.py.
FEWEST_FACTORED = 1 << 17
# An element of a gradient that autograd forms costs as much as so many multiplications. Such
# gradients may fill so many elements, plus half as many as the factors. From the same models.
FORMING_COST, ROOM = 32, 1 << 22


class Graph:
    """That of one example's loss. Inside vmap, `examples` says how many it stands for."""

    def __init__(self, loss: Tensor, leaves: list[Tensor], examples: int) -> None:
        self._loss, self._leaves = loss, leaves
        self._uses: dict[int, list[Use]] = {}  # by the leaf's position
        self.unfactorable_bytes = 0  # of one example's gradients that have to be formed
        self._hooked = autograd.isolate_hooks(loss)
        # For each node: those that use its results, with which argument and which result.
        self._users: dict[Node, list[tuple[Node, int, int]]] = defaultdict(list)
        accumulators = self._walk(loss.grad_fn)
        is_narrow = self._has_half_precision()
        fewest = 0 if is_narrow else FEWEST_FACTORED
        for position, leaf in enumerate(leaves):
            node = accumulators.get(id(leaf))
            if node is None:
                continue
            elements = leaf.numel()
            is_worth_a_look = elements * examples >= fewest and leaf.is_floating_point()
            uses = self._uses_of(node, 0, whole(leaf.shape)) if is_worth_a_look else None
            uses = [use for use in uses or () if use.size]
            if not uses or autograd.has_gradient_hooks(leaf):
                self.unfactorable_bytes += elements * leaf.element_size()
            elif is_narrow or _factors_pay(elements, uses):
                self._uses[position] = uses
        self._layers = {use.node for uses in self._uses.values() for use in uses}
        if not is_narrow:
            self._form_what_is_quicker(examples)

    def _has_half_precision(self) -> bool:
        """Whether a parameter is in half precision, or the graph holds a cast to it."""
        casts = (node for node in self._users if node.name() == "ToCopyBackward0")
        dtypes = {leaf.dtype for leaf in self._leaves}.union(map(autograd.result_dtype, casts))
        return any(dtype.itemsize < 4 for dtype in dtypes)

    def _form_what_is_quicker(self, examples: int) -> None:
        """Gram matrices of many steps take longer than the gradient itself, if there is room."""
        room = ROOM + sum(use.size for uses in self._uses.values() for use in uses) * examples // 2
        costs = {i: _gram_cost(uses) / self._leaves[i].numel() for i, uses in self._uses.items()}
        for position in sorted(costs, key=costs.__getitem__, reverse=True):
            needed = self._leaves[position].numel() * examples
            if costs[position] > FORMING_COST and needed <= room:
                room -= needed
                del self._uses[position]

    def computed_weight_bytes(self, least: int) -> int:
        """Of the largest weight such as `w + b @ a`, or 0 if none has `least` elements.

        The examples share the weight, but each has its own gradient of it. A weight is known by
        being larger than its factors. So is a matrix of attention scores, which does no harm.
        """
        most = 0
        for node in self._users:
            if (name := node.name()) not in NODES or node in self._layers:
                continue
            for argument, (earlier, number) in enumerate(node.next_functions):
                if earlier is None or (name, argument) not in USES:
                    continue
                shape = autograd.result_shape(earlier, number)
                elements = math.prod(shape)
                use = USES[name, argument](node, whole(shape)) if elements >= least else None
                if use and use.size < elements and any(map(transforms.batch_levels, use.kept)):
                    most = max(most, elements * autograd.result_dtype(earlier, number).itemsize)
        return most

    def _walk(self, root: Any) -> dict[int, Node]:
        """Returns the node of each leaf, by the leaf's id."""
        accumulators = {}
        nodes = [] if root is None else [root]
        for node in nodes:
            edges = node.next_functions
            if not edges and autograd.is_accumulator(node):
                accumulators[id(node.variable)] = node
            elif autograd.is_custom(node):  # it may edit a gradient that is also a factor
                node.register_prehook(_copies)
            for argument, (earlier, number) in enumerate(edges):
                if earlier is not None:
                    if earlier not in self._users:
                        nodes.append(earlier)
                    self._users[earlier].append((node, argument, number))
        return accumulators

    def _uses_of(self, node: Node, number: int, place: Place) -> list[Use] | None:
        """Of a node's result, which is that place of a weight. None unless all have factors."""
        uses: list[Use] = []
        for user, argument, used in self._users[node]:
            if used != number:
                continue
            name = user.name()
            if autograd.is_custom(user) or autograd.node_number(user) in self._hooked:
                return None
            if name in VIEWS:
                found = self._uses_of_views(user, place)
            elif (name, argument) in USES and 0 not in place.sizes:
                use = USES[name, argument](user, place)
                found = None if use is None else [use]
            else:
                return None
            if found is None:
                return None
            uses += found
        return uses

    def _uses_of_views(self, node: Node, place: Place) -> list[Use] | None:
        if node not in self._users:  # it is the loss
            return None
        uses: list[Use] = []
        for number in sorted({number for _, _, number in self._users[node]}):
            view = VIEWS[node.name()](place, node, number)
            found = None if view is None else self._uses_of(node, number, view)
            if found is None:
                return None
            uses += found
        return uses

    def backward(self, retain_graph: bool) -> list[Tensor | list[Term] | None]:
        """For each leaf its gradient, or the terms of that, or None if it has none."""
        if not self._loss.requires_grad:
            return [None] * len(self._leaves)
        uses = [use for each in self._uses.values() for use in each]
        kept = [(x, autograd.version(x)) for use in uses for x in use.kept if not x.is_inference()]
        edges = list(dict.fromkeys(use.edge for use in uses))
        formed = [i for i in range(len(self._leaves)) if i not in self._uses]
        wanted: Any = [*edges, *(self._leaves[i] for i in formed)]
        with kept_by_their_nodes(uses):
            seed = torch.ones_like(self._loss)
            found = torch.autograd.grad(
                self._loss, wanted, seed, retain_graph=retain_graph, allow_unused=True
            )
            if any(autograd.version(x) != version for x, version in kept):
                raise RuntimeError("the backward pass edits in place a tensor that it has to read")
            grads: dict[Any, Any] = dict(zip([*edges, *formed], found, strict=True))
            for position, each in self._uses.items():
                reached = [use for use in each if use.behind or grads[use.edge] is not None]
                terms = [use.term(_dense(grads[use.edge])) for use in reached]
                grads[position] = [term for term in terms if term is not None] or None
        return [grads[position] for position in range(len(self._leaves))]


def _gram_cost(uses: list[Use]) -> int:
    return sum(use.steps for use in uses) * sum(use.steps * use.width for use in uses)


def _factors_pay(elements: int, uses: list[Use]) -> bool:
    """If not, the gradient takes less memory than its factors, and is quicker formed at once."""
    return sum(use.size for use in uses) < elements


def _dense(grad: Tensor | None) -> Tensor | None:
    return grad.to_dense() if grad is not None and grad.is_sparse else grad


def _copies(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if grad is None else grad.clone() for grad in grads)
