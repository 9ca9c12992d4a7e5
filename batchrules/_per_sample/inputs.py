"""Checks and flattens what a gradient function is called with."""

import copy
import numbers
from collections import UserDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils import _pytree as pytree

from batchrules._control_flow.arguments import Arguments
from batchrules._core.mapping import flatten_tuple, is_flat
from batchrules._core.storages import share_memory
from batchrules._per_sample.arithmetic import Limit, norm_dtype


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"of type {type(value).__name__}"


def leaf_name(name: str, tree: Any, place: int) -> str:
    """As in "params['fc.weight']"."""
    return name + pytree.keystr(pytree.tree_leaves_with_path(tree)[place][0])


class Params(NamedTuple):
    leaves: list[Tensor]
    like: Callable[[list[Tensor]], Any]  # puts other leaves into the same tree
    dtype: torch.dtype  # of norms and products

    def name(self, place: int) -> str:
        return leaf_name("params", self.like(self.leaves), place)


def name_of_memory(
    params: Params, batches: list[Arguments], named: list[Any], tensor: Tensor
) -> str:
    """Finds a plain tensor among the parameters, the batches and the dicts in `named`."""
    names = {params.name(place): leaf for place, leaf in enumerate(params.leaves)}
    for batch in batches:
        if any(share_memory(leaf, tensor) for leaf in batch.leaves):
            return "the batch, in memory that the examples share"
    for each in named:
        names |= each if type(each) is dict else {}
    found = (k for k, x in names.items() if isinstance(x, Tensor) and share_memory(x, tensor))
    return str(next(found, ""))


def flatten_params(name: str, tree: Any) -> Params:
    if type(tree) is dict and all(
        isinstance(x, Tensor) for x in tree.values()
    ):  # the usual, quickly
        names = list(tree)
        leaves, like = list(tree.values()), lambda leaves: dict(zip(names, leaves, strict=True))
    else:
        leaves, structure = pytree.tree_flatten(tree)
        like = structure.unflatten
    for place, leaf in enumerate(leaves):
        if not (isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())):
            raise TypeError(
                f"{name}: {leaf_name('params', tree, place)} is {describe(leaf)}, but params may "
                "hold only floating-point or complex tensors, as dict(model.named_parameters()) "
                "does."
            )
        if is_lazy(leaf):
            raise ValueError(
                f"{name}: {leaf_name('params', tree, place)} is not initialised, so its gradient "
                "has no shape. Call the lazy model once first, on an example that is not private."
            )
    if not any(leaf.numel() for leaf in leaves):
        raise ValueError(f"{name}: params is empty, so there is nothing to differentiate.")
    return Params(leaves, like, norm_dtype(leaves))


def check_max_norm(name: str, max_norm: Any) -> None:
    for place, leaf in enumerate(pytree.tree_leaves(max_norm)):
        is_number = isinstance(leaf, numbers.Real) and not isinstance(leaf, bool)
        if not (is_number and leaf > 0):
            where = f"{name}: {leaf_name('max_norm', max_norm, place)}"
            if is_number:
                raise ValueError(f"{where} must be positive, but is {leaf}.")
            raise TypeError(f"{where} must be a number, but is {describe(leaf)}.")


def flatten_max_norm(name: str, max_norm: Any, params: Params) -> Limit:
    if isinstance(max_norm, numbers.Real):
        return float(max_norm)
    given = dict(pytree.tree_leaves_with_path(max_norm))
    paths = dict(pytree.tree_leaves_with_path(params.like(params.leaves)))
    for path in (*paths, *given):
        if (path in given) != (path in paths):
            has, lacks = ("max_norm", "params") if path in given else ("params", "max_norm")
            raise ValueError(
                f"{name}: max_norm must be one number, or have one for each tensor of params, but "
                f"there is a {has}{pytree.keystr(path)} and no {lacks}{pytree.keystr(path)}."
            )
    return [float(given[path]) for path in paths]


def flatten_batch(name: str, batch: tuple[Any, ...], called: str = "batch") -> Arguments:
    tree = batch if is_flat(batch) else _open_mappings(batch)
    leaves, structure = flatten_tuple(tree)
    if not leaves:
        usage = "f(params, batch, other)" if name == "grad_dots" else "f(params, *batch)"
        raise TypeError(f"{name}: no {called} was given. Call it as {usage}.")
    for place, leaf in enumerate(leaves):
        if not isinstance(leaf, Tensor) or leaf.dim() == 0:
            raise TypeError(
                f"{name}: {leaf_name(called, tree, place)} is {describe(leaf)}, but must be a "
                "tensor with the examples in dim 0. Let loss_fn close over what the examples share."
            )
        if leaf.shape[0] != leaves[0].shape[0]:
            raise ValueError(
                f"{name}: {leaf_name(called, tree, place)} has {len(leaf)} examples in dim 0, "
                f"but {leaf_name(called, tree, 0)} has {len(leaves[0])}."
            )
    return Arguments.of_tree(leaves[0].shape[0], leaves, [0] * len(leaves), structure)


@dataclass
class _Opened:
    """A mapping of a type that pytree does not know, such as a tokenizer's `BatchEncoding`."""

    mapping: Mapping[Any, Any]


def _open_mappings(tree: Any) -> Any:
    return pytree.tree_map(lambda x: _Opened(x) if isinstance(x, Mapping) else x, tree)


def _flatten(opened: _Opened) -> tuple[list[Any], Any]:
    return _open_mappings(list(opened.mapping.values())), opened.mapping


def _flatten_with_keys(opened: _Opened) -> tuple[list[Any], Any]:
    values, mapping = _flatten(opened)
    return list(zip(map(pytree.MappingKey, mapping), values, strict=True)), mapping


def _with_values(values: Any, mapping: Mapping[Any, Any]) -> Any:
    """Of the same type where a copy is sure to have items of its own, and otherwise a dict."""
    items = dict(zip(mapping, values, strict=True))
    if not isinstance(mapping, dict | UserDict):
        return items
    try:
        example = copy.copy(mapping)
        for key, value in items.items():
            example[key] = value
    except TypeError:  # it is read-only
        return items
    attributes = getattr(example, "__dict__", {})
    for key in attributes.keys() & items.keys():
        if attributes[key] is mapping[key]:  # it offers its items as attributes too
            attributes[key] = items[key]
    return example


pytree.register_pytree_node(
    _Opened, _flatten, _with_values, flatten_with_keys_fn=_flatten_with_keys
)
