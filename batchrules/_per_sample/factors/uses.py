"""The ops that give a weight's gradient as factors, by the names of their autograd nodes.

Each function here looks at a node before the backward pass. It returns None if this use has no
factors after all. It runs inside vmap, so its tensors are those of one example.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from batchrules._core.autograd import node_number, plain, result_dtype, result_shape, saved
from batchrules._core.transforms import outside_transforms
from batchrules._ops.bags import MAX, bag_of_each, bag_terms
from batchrules._per_sample import costs
from batchrules._per_sample.factors.places import Place
from batchrules._per_sample.factors.terms import (
    Convolution,
    Lookup,
    Routed,
    Term,
    Window,
    product,
    rescaled,
)


class Use(NamedTuple):
    """One op's use of a weight. Its numbers are for one example, and only costs.py reads them."""

    node: Node
    kept: tuple[Tensor, ...]  # the saved tensors that `term` reads
    size: int  # the number of elements in the factors
    steps: int  # T, or 0 if the norm needs no Gram matrix
    width: int  # the number of elements in both factors at one step
    term: Callable[[Any], Term | Routed | None]  # makes the term from the gradient at `edge`
    # An RNN's node computes its own factors. The gradient at this edge is asked for to make it run.
    behind: GradientEdge | None = None

    @property
    def edge(self) -> GradientEdge:
        return self.behind or GradientEdge(self.node, 0)

    def after(self, scaling: "Scaling") -> "Use":
        """Returns this use for a weight that was multiplied by a number first."""
        return self._replace(term=lambda grad: (x := self.term(grad)) and rescaled(x, scaling))


def _as_stack(place: Place) -> Place:
    missing = 3 - len(place.sizes)
    return Place((1,) * missing + place.sizes, (0,) * missing + place.strides, place.offset)


def _matrix_product(other: str, is_first: bool, node: Node, place: Place) -> Use | None:
    """Reads a product of two matrices or stacks. The node saves the `other` under that name."""
    place, operand = _as_stack(place), plain(saved(node, other))
    one = Place(place.sizes[1:], place.strides[1:])
    if operand.layout != torch.strided or one.repeats_elements:
        return None
    alpha = saved(node, "alpha") if "dd" in node.name() else 1

    def term(grad: Tensor) -> Term:
        x, g = (t if t.dim() > 1 else t[:, None] for t in (operand, grad))
        x, g = (t if t.dim() > 2 else t[None] for t in (x, g if alpha == 1 else g * alpha))
        return product(place, g.mT, x.mT) if is_first else product(place, x, g)

    size, width = operand.numel() + math.prod(result_shape(node)), sum(one.sizes)
    width *= place.sizes[0] if place.strides[0] else 1
    return Use(node, (operand,), size, size // width, width, term)


def _experts(node: Node, place: Place) -> Use | None:
    """`grouped_mm` gives some of its (T, m) rows to each weight of a stack."""
    rows, ends = plain(saved(node, "self")), saved(node, "offs")
    if ends is None or rows.dim() != 2 or len(place.sizes) != 3 or place.repeats_elements:
        return None
    ends, (experts, m, n) = plain(ends), place.sizes

    def term(grad: Tensor) -> Routed:
        ordered, left, right = product(place, rows[None], grad[None])
        return Routed(ordered, ends, left[0], right[0])

    steps = min(len(rows), -(-costs.BUSIEST_EXPERT * len(rows) // experts))
    return Use(node, (rows, ends), steps * experts * (m + n), steps, experts * (m + n), term)


def _convolution(node: Node, place: Place) -> Use | None:
    input = plain(saved(node, "input"))
    if place.repeats_elements or input.layout != torch.strided:
        return None
    window = Window(*(saved(node, name) for name in Window.__annotations__))
    size = input.numel() + math.prod(result_shape(node))
    centres = input.shape if window.transposed else result_shape(node)
    steps, width = centres[0] * math.prod(centres[2:]), math.prod(place.sizes[1:]) * window.groups
    term = lambda grad: Convolution(place, window, grad, input)
    return Use(node, (input,), size, steps, width + place.sizes[0], term)


def _lookup(
    node: Node,
    place: Place,
    indices: Tensor,
    values: Callable[[Tensor], Tensor],
    *kept: Tensor,
    in_range: bool = False,
) -> Use | None:
    """`values` maps the gradient to a row for each index.

    Unless the op has checked that they are `in_range`, an index may count from the end.
    """
    rows, width = place.sizes[0], math.prod(place.sizes[1:])
    table = place.then("view", (1, rows, width))
    if table is None or table.repeats_elements or indices.dtype not in (torch.int, torch.long):
        return None

    def term(grad: Tensor) -> Term:
        places = indices.flatten()
        if places.dtype != torch.long or places.device != grad.device:
            places = places.to(grad.device, torch.long)
        places = places if in_range else places % rows
        return Lookup(table, places, values(grad).reshape(indices.numel(), width))

    return Use(node, (indices, *kept), indices.numel() * width, 0, width, term)


def _embedding(node: Node, place: Place) -> Use | None:
    indices, padding = plain(saved(node, "indices")), saved(node, "padding_idx")
    if saved(node, "scale_grad_by_freq"):
        return None
    if padding < 0:
        return _lookup(node, place, indices, lambda grad: grad, in_range=True)
    return _lookup(node, place, indices, lambda grad: grad.where(indices[..., None] != padding, 0))


def _bag(node: Node, place: Place) -> Use | None:
    mode, padding = saved(node, "mode"), saved(node, "padding_idx")
    if mode == MAX or saved(node, "scale_grad_by_freq"):
        return None
    names = "indices", "offsets", "result1", "result2"
    indices, offsets, bag_of, sizes = (plain(saved(node, name)) for name in names)
    weights = saved(node, "per_sample_weights")
    weights = None if weights is None else plain(weights)

    def values(grad: Tensor) -> Tensor:
        bags = bag_of_each(indices, offsets, bag_of)
        return bag_terms(grad, indices, bags, sizes, mode, weights, padding)[0]

    return _lookup(node, place, indices, values, offsets, *([] if weights is None else [weights]))


def _index(node: Node, place: Place) -> Use | None:
    first, *others = saved(node, "indices")
    return None if others or first is None else _lookup(node, place, plain(first), lambda x: x)


def _index_select(node: Node, place: Place) -> Use | None:
    if not place.sizes or saved(node, "dim") % len(place.sizes):
        return None
    return _lookup(node, place, plain(saved(node, "index")), lambda grad: grad)


_RNN_WEIGHTS = 3, 4, 7  # the arguments of batchrules::rnn_layer that are w_ih, w_hh and w_hr


def _recurrent(which: int, node: Node, place: Place) -> Use | None:
    edges = enumerate(node.next_functions)
    others = [GradientEdge(x, at) for i, (x, at) in edges if x and i not in _RNN_WEIGHTS]
    *lead, _ = result_shape(node)
    if not others or len(place.sizes) != 2 or place.repeats_elements:
        return None

    def term(_: Tensor | None) -> Term | None:
        with outside_transforms():
            factors = torch.ops._batchrules.kept_rnn_factors(node_number(node))
        sides = [plain(x).flatten(0, -2)[None] for x in factors[2 * which : 2 * which + 2]]
        return product(_as_stack(place), *sides) if sides else None

    steps, width = math.prod(lead), sum(place.sizes)
    return Use(node, (), steps * width, steps, width, term, behind=others[-1])


@contextlib.contextmanager
def keeping(uses: list[Use]) -> Iterator[None]:
    """In this block, the recurrent layers among the uses keep their factors for `term`."""
    numbers = [node_number(use.node) for use in uses if use.behind]
    try:
        if numbers:
            torch.ops._batchrules.keep_rnn_factors(numbers)
        yield
    finally:
        if numbers:
            torch.ops._batchrules.keep_rnn_factors([])


Reader = Callable[[Node, Place], Use | None]


def _products(node: str, first: str, second: str, at: int = 0) -> dict[tuple[str, int], Reader]:
    return {
        (node, at): functools.partial(_matrix_product, second, True),
        (node, at + 1): functools.partial(_matrix_product, first, False),
    }


# A key holds the node's name, and which of its differentiable arguments the weight is.
USES: dict[tuple[str, int], Reader] = {
    **_products("MmBackward0", "self", "mat2"),
    **_products("BmmBackward0", "self", "mat2"),
    **_products("AddmmBackward0", "mat1", "mat2", at=1),
    **_products("BaddbmmBackward0", "batch1", "batch2", at=1),
    ("MvBackward0", 0): functools.partial(_matrix_product, "vec", True),
    ("AddmvBackward0", 1): functools.partial(_matrix_product, "vec", True),
    ("GroupedMmBackward0", 1): _experts,
    ("ConvolutionBackward0", 1): _convolution,
    ("EmbeddingBackward0", 0): _embedding,
    ("EmbeddingBagBackward0", 0): _bag,
    ("IndexBackward0", 0): _index,
    ("IndexSelectBackward0", 0): _index_select,
    **{
        ("RnnLayerBackward", argument): functools.partial(_recurrent, which)
        for which, argument in enumerate(_RNN_WEIGHTS)
    },
}
NODES = {name for name, _ in USES}

Scaling = Callable[[Tensor], Tensor]

# These ops may multiply a weight by a number, which they save under the given name.
SCALINGS: dict[tuple[str, int], tuple[Callable[[Tensor, Any], Tensor], str]] = {
    ("MulBackward0", 0): (torch.mul, "other"),
    ("MulBackward0", 1): (torch.mul, "self"),
    ("MulBackward1", 0): (torch.mul, "other"),
    ("DivBackward0", 0): (torch.div, "other"),
    ("DivBackward1", 0): (torch.div, "other"),
}


def scaling_by(node: Node, argument: int, place: Place) -> Scaling | None:
    """Returns what the node does to a gradient, if it multiplies the weight by a real number."""
    if (node.name(), argument) not in SCALINGS or result_shape(node) != place.sizes:
        return None
    op, name = SCALINGS[node.name(), argument]
    number = saved(node, name)
    if result_dtype(node).is_complex or (isinstance(number, Tensor) and number.numel() != 1):
        return None
    number = plain(number).reshape(()) if isinstance(number, Tensor) else number
    return lambda factor: op(factor, number)
