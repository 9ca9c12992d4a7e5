"""Makes `torch.func.linearize` right for a function that edits a tensor in place.

It traces forward mode, and computes once whatever does not depend on the tangents. An edit of such
a tensor then builds on the last call's edit, or goes to a copy of a view and is lost.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch import eager_transforms
from torch._ops import OpOverload
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental import const_fold

from batchrules._core import schemas
from batchrules._core.patches import patch


def _is_alias(node: Any) -> bool:
    """Returns whether the node's result is in the memory of its first argument."""
    if node.target in (operator.getitem, torch.ops.aten._unsafe_view.default):
        return True
    return isinstance(node.target, OpOverload) and any(
        result.alias_info for result in node.target._schema.returns
    )


def _edited(module: GraphModule) -> set[Node]:
    """Finds the nodes that allocate memory to which a later node writes."""
    written: list[Any] = []
    for node in module.graph.nodes:
        if isinstance(node.target, OpOverload):
            names = schemas.argument_names(node.target)
            given = dict(zip(names, node.args, strict=False)) | node.kwargs
            for argument in node.target._schema.arguments:
                if argument.alias_info and argument.alias_info.is_write:
                    map_arg(given.get(argument.name), written.append)
    owners = set()
    for node in written:
        while _is_alias(node):
            node = node.args[0]
        owners.add(node)
    return owners


def _wrap_step(stock: Callable[..., Any], step: Callable[..., Any]) -> Callable[..., Any]:
    """`linearize` passes its two steps, tracing and folding, through the patched function."""
    run = stock(step)
    if step is not const_fold.split_const_subgraphs:
        return run
    return lambda module: run(module, _edited(module).__contains__)


patch(eager_transforms, "lazy_dynamo_disallow", _wrap_step)
