"""`register`, which puts a user's rule at the front of an op's chain."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from batchrules import _audit, _explain
from batchrules._core import plumbing, registry, schemas, transforms
from batchrules._core.autocast import autocast_first
from batchrules._core.chains import BEFORE_TRANSFORMS, IN_VMAP, Link, Stage
from batchrules._core.plumbing import Entry, decompose, intercept
from batchrules.fallbacks._rule_checks import check_fits, checked, refusing_draws

Kernel = Callable[..., Any]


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
    """Put a rule at the front of an op's chain.

    It fires for each call with a batched argument, whatever other transforms are active, and after
    autocast has cast the arguments. It follows the process-wide switch and shows in `rules()`. A
    rule that returns `NotImplemented` leaves the call to the rules that the op had before.

    Args:
        op: One overload, or its name as `audit()` prints it, such as `"aten::add.Tensor"`.
        rule: `pointwise`, `fold_into_dim0`, `decompose(fn)`, `intercept(fn)`, or a function
            `rule(op, *args, **kwargs)` that gets a `Batched` for each tensor. For each result of
            shape `(*)` it returns a `(B, *)` tensor, a `Batched`, or None if it is undefined.

    Returns:
        An object whose `remove()` takes the rule out again, as does the end of a `with` block.

    Raises:
        ValueError: There is no such op, or this kind of rule cannot work for it.
    """
    op = _as_overload(op)
    check_fits(op, rule)
    with registry.disabled():  # so that the dispatcher shows stock's kernels alone
        kernels = {key: autocast_first(op, run) for key, run in _kernels(op, rule).items()}
        link = Link(op.name(), Stage.USER, "user", _audit.users_line(), kernels)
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


def _kernels(op: OpOverload, rule: Entry) -> dict[str, Kernel]:
    if isinstance(rule, intercept):
        return {BEFORE_TRANSFORMS: plumbing.declining_own_calls(rule.fn)}
    early = _is_gone_before_vmap(op)
    if isinstance(rule, decompose):
        rule = decompose(plumbing.declining_own_calls(rule.fn))
    elif early and schemas.aliases_an_argument(op):
        raise ValueError(
            f"{op.name()} cannot take a batch rule. It is rewritten in other ops before "
            "vmap(grad(f)) would reach the rule, and its result shares memory with an argument. "
            "Give it decompose(fn) or intercept(fn)."
        )
    else:
        rule = checked(rule)
    kernels: dict[str, Kernel] = {IN_VMAP: functools.partial(plumbing.run_batched, op, rule)}
    if early:
        run = functools.partial(_run_early, op, rule)
        kernels[BEFORE_TRANSFORMS] = plumbing.declining_own_calls(run)
    return kernels


def _is_gone_before_vmap(op: OpOverload) -> bool:
    """Whether something may answer a call, or turn it into others, before a batch rule sees it."""
    name = op.name()
    return (
        schemas.is_composite(name)
        or schemas.has_kernel(name, BEFORE_TRANSFORMS)
        or (_is_random(op) and schemas.has_kernel(name, "FuncTorchVmapMode"))
        or any(
            BEFORE_TRANSFORMS in link.kernels and link.stage != Stage.AUTOCAST
            for link in registry.chain(name)
        )
    )


def _is_random(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _run_early(op: OpOverload, rule: Kernel | decompose, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a rule for the innermost vmap that batches an argument, before any transform."""
    tensors = plumbing.tensors_in((args, kwargs))
    level = max((level for x in tensors for level in transforms.batch_levels(x)), default=0)
    kinds = transforms.kinds()
    if not 0 < level <= len(kinds):
        return NotImplemented
    if isinstance(rule, decompose):
        return rule.fn(*args, **kwargs)
    if _is_random(op) and transforms.is_traced():  # a trace would hide a draw
        return NotImplemented

    only_vmaps = set(kinds[level:]) <= {"Vmap"}
    with refusing_draws(op, tensors), contextlib.nullcontext() if only_vmaps else torch.no_grad():
        values = plumbing.run_batched_early(op, rule, level, *args, **kwargs)
    if only_vmaps or values is NotImplemented:
        return values

    # A batch rule has no derivative for one example, so that comes from the op's next rule.
    tracked, structure = pytree.tree_flatten(op(*args, **kwargs))
    pairs = zip(pytree.tree_leaves(values), tracked, strict=True)
    return pytree.tree_unflatten([_with_derivative(op, *pair) for pair in pairs], structure)


def _with_derivative(op: OpOverload, value: Any, tracked: Any) -> Any:
    if not isinstance(tracked, Tensor) or not (tracked.is_floating_point() or tracked.is_complex()):
        return value
    if value is None or value.shape != tracked.shape:
        given = None if value is None else f"shape {tuple(value.shape)}"
        raise RuntimeError(
            f"The batch rule for {op.name()} returned {given} for each example, but the op's "
            f"result has shape {tuple(tracked.shape)}."
        )
    value = value.detach().to(tracked.dtype)
    return torch.where(tracked.isfinite(), value + (tracked - tracked.detach()), tracked)
