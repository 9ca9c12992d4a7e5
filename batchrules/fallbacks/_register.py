"""`register`, which puts a user's rule at the front of an op's chain."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from batchrules import _audit, _explain
from batchrules._control_flow.generators import States
from batchrules._core import plumbing, registry, schemas, transforms
from batchrules._core.chains import BEFORE_TRANSFORMS, IN_VMAP, Link, Stage
from batchrules._core.plumbing import Entry, decompose, intercept


class Registration:
    """What `register` returns. As a `with` block, it removes the rule at the end."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def remove(self) -> None:
        """Take the rule out of its op's chain. A second call does nothing."""
        registry.remove(self._link)

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def register(op: OpOverload | str, rule: Entry) -> Registration:
    """Put a rule at the front of an op's chain, where it fires under every transform.

    It follows the process-wide switch and shows in `rules()`. A rule that returns `NotImplemented`
    leaves the call to the rules that the op had before.

    Args:
        op: One overload, or its name as `audit()` prints it, such as "aten::add.Tensor".
        rule: `pointwise`, `fold_into_dim0`, `decompose(fn)`, `intercept(fn)`, or a function
            `rule(op, *args, **kwargs)` that gets a `Batched` for each tensor and returns tensors
            whose first dim is the batch.

    Returns:
        An object whose `remove()` takes the rule out again, as does the end of a `with` block.
    """
    op = _as_overload(op)
    function = rule.fn if isinstance(rule, decompose | intercept) else rule
    if not callable(function):
        raise TypeError(f"rule must be a function, decompose(fn) or intercept(fn), not {rule!r}")
    link = Link(op.name(), Stage.USER, "user", _audit.users_line(), _kernels(op, rule))
    registry.add([link])
    return Registration(link)


def _as_overload(op: object) -> OpOverload:
    if not isinstance(op, OpOverload | str):
        raise TypeError(
            f"op must be one overload, such as torch.ops.aten.sin.default, or its name, not {op!r}"
        )
    name = op if isinstance(op, str) else op.name()
    found = _explain.ops_named(name)
    if name in found or len(found) == 1:
        overload = schemas.find(name if name in found else found[0])
        assert overload is not None
        return overload
    raise ValueError(f"op must be one overload, but {name!r} has several: {', '.join(found)}.")


def _kernels(op: OpOverload, rule: Entry) -> dict[str, Callable[..., Any]]:
    if isinstance(rule, intercept):
        return {BEFORE_TRANSFORMS: plumbing.declining_own_calls(rule.fn)}
    name = op.name()
    in_vmap: dict[str, Callable[..., Any]] = {
        IN_VMAP: functools.partial(plumbing.run_batched, op, rule)
    }
    # Such an op is gone, or has become others, before the call comes to a vmap.
    intercepted = any(link.stage == Stage.INTERCEPT for link in registry.chain(name))
    if not (schemas.is_composite(name) or intercepted or _has_users_intercept(name)):
        return in_vmap
    if not isinstance(rule, decompose) and schemas.aliases_an_argument(op):
        raise ValueError(
            f"{name} cannot take a batch rule. It is rewritten in other ops before vmap(grad(f)) "
            "would reach the rule, and its result shares memory with an argument. Give it "
            "decompose(fn) or intercept(fn)."
        )
    early = plumbing.declining_own_calls(functools.partial(_run_early, op, rule))
    return {BEFORE_TRANSFORMS: early, **in_vmap}


def _has_users_intercept(name: str) -> bool:
    return any(
        x.stage == Stage.USER and BEFORE_TRANSFORMS in x.kernels for x in registry.chain(name)
    )


def _run_early(
    op: OpOverload, rule: Callable[..., Any] | decompose, /, *args: Any, **kwargs: Any
) -> Any:
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    level = max((level for x in tensors for level in transforms.batch_levels(x)), default=0)
    kinds = transforms.kinds()
    if not 0 < level <= len(kinds):
        return NotImplemented
    if isinstance(rule, decompose):
        return rule.fn(*args, **kwargs)
    if set(kinds[level:]) <= {"Vmap"}:
        return plumbing.run_batched_early(op, rule, level, *args, **kwargs)

    # A batch rule has no derivative for one example, so that comes from the op's next rule.
    states = States({x.device for x in tensors})
    with torch.no_grad():
        values = plumbing.run_batched_early(op, rule, level, *args, **kwargs)
    if values is NotImplemented:
        return NotImplemented
    if states.torch_has_moved():
        raise RuntimeError(
            f"The batch rule for {op.name()} draws random numbers, so its result would not match "
            "the derivative, which is torch's. Give the op decompose(fn) or intercept(fn)."
        )
    tracked, structure = pytree.tree_flatten(op(*args, **kwargs))
    pairs = zip(pytree.tree_leaves(values), tracked, strict=True)
    return pytree.tree_unflatten([_with_derivative(*pair) for pair in pairs], structure)


def _with_derivative(value: Any, tracked: Any) -> Any:
    if not isinstance(tracked, Tensor) or not (tracked.is_floating_point() or tracked.is_complex()):
        return value
    value = value.detach().to(tracked.dtype)
    return torch.where(tracked.isfinite(), value + (tracked - tracked.detach()), tracked)
