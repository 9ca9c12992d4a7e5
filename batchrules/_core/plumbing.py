"""Unwrap, call the rule, wrap: what turns a line of the Python table into a dispatcher kernel."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _ExcludeDispatchKeyGuard, _functorch
from torch._ops import OpOverload
from torch.autograd import forward_ad

_BATCHED = DispatchKeySet(DispatchKey.FuncTorchBatched)


@dataclass(slots=True)
class Batched:
    """A rule's view of a tensor argument or result. With no `bdim`, the examples share `value`."""

    value: Tensor
    bdim: int | None
    batch_size: int = 0  # a result need not say

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example."""
        sizes = tuple(self.value.shape)
        return sizes if self.bdim is None else sizes[: self.bdim] + sizes[self.bdim + 1 :]

    @property
    def rank(self) -> int:
        """The rank of one example."""
        return self.value.dim() - (self.bdim is not None)

    def aligned(self, rank: int = 0) -> Tensor:
        """Ready to broadcast: the batch dim, of size 1 if shared, then size-1 dims up to `rank`."""
        if self.bdim is None:
            value = self.value.unsqueeze(0)
        else:
            value = self.value.movedim(self.bdim, 0) if self.bdim else self.value
        for _ in range(rank - self.rank):
            value = value.unsqueeze(1)
        return value

    def front(self, rank: int = 0) -> Tensor:
        """As `aligned`, with a shared value expanded to the batch size."""
        value = self.aligned(rank)
        return value.expand(self.batch_size, *value.shape[1:]) if self.bdim is None else value

    def flat(self) -> Tensor:
        """One row for each example."""
        return self.front().reshape(self.batch_size, math.prod(self.shape))


@dataclass(frozen=True)
class decompose:
    """A table entry that rewrites the op in others, which vmap then batches by their own rules.

    `fn` takes the op's arguments as one example sees them.
    """

    fn: Callable[..., Any]


@dataclass(frozen=True)
class intercept:
    """As `decompose`, but under every transform and before any has seen the call.

    This is how to replace a composite op: `grad` takes it apart before a batch rule could fire.
    """

    fn: Callable[..., Any]
    linearize: bool = False  # also under `linearize`, which the dispatcher takes for no transform


# A plain callable is a batch rule: rule(op, *args, **kwargs), with a Batched for each tensor. It
# returns the op's results, each a Batched or a tensor whose first dim is the batch. Any entry may
# return NotImplemented, which leaves the call to the kernel that it replaced.
Entry = Callable[..., Any] | decompose | intercept


def install(library: torch.library.Library, op: OpOverload, entry: Entry) -> None:
    if not isinstance(entry, intercept):
        _override(library, op, "FuncTorchBatched", functools.partial(_run_batched, op, entry))
        return
    _override(library, op, "FuncTorchDynamicLayerFrontMode", entry.fn)
    if entry.linearize:  # this key comes before autograd, and plain eager code never has it
        _override(library, op, "PythonTLSSnapshot", functools.partial(_run_linearized, entry.fn))


def _run_linearized(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`linearize` traces dual tensors."""
    tracer = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return fn(*args, **kwargs) if tracer and forward_ad._current_level >= 0 else NotImplemented


def _override(
    library: torch.library.Library, op: OpOverload, key: str, run: Callable[..., Any]
) -> None:
    replaced = torch.library.get_kernel(op, getattr(DispatchKey, key))  # far quicker than by name

    def kernel(keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        # The dispatcher drops trailing arguments that equal their defaults.
        positional, keyword = _defaults(op)
        result = run(*args, *positional[len(args) :], **(keyword | kwargs))
        return replaced.call_boxed(keys, *args, **kwargs) if result is NotImplemented else result

    library.impl(op, kernel, key, with_keyset=True)


@functools.cache
def _defaults(op: OpOverload) -> tuple[list[Any], dict[str, Any]]:
    arguments = op._schema.arguments
    return (
        [a.default_value for a in arguments if not a.kwarg_only],
        {a.name: a.default_value for a in arguments if a.kwarg_only},
    )


def _run_batched(
    op: OpOverload, rule: Callable[..., Any] | decompose, /, *args: Any, **kwargs: Any
) -> Any:
    interpreter = _functorch.peek_interpreter_stack()
    if interpreter is None:
        raise RuntimeError(
            f"{op.name()}: a tensor has escaped from inside a vmap. "
            "Return it from the mapped function instead of storing it."
        )
    level = interpreter.level()
    batch_size = _functorch.CVmapInterpreterPtr(interpreter).batchSize()
    any_batched = False

    def unwrap(arg: Any) -> Any:
        nonlocal any_batched
        if isinstance(arg, Tensor):
            value, bdim = _functorch._unwrap_batched(arg, level)
            any_batched |= bdim is not None
            return Batched(value, bdim, batch_size)
        return [unwrap(item) for item in arg] if isinstance(arg, list) else arg

    unwrapped = [unwrap(arg) for arg in args]
    unwrapped_kwargs = {name: unwrap(arg) for name, arg in kwargs.items()}
    if any_batched and isinstance(rule, decompose):
        return rule.fn(*args, **kwargs)
    with _ExcludeDispatchKeyGuard(_BATCHED):
        if not any_batched:  # only an outer vmap batches these
            return op(*args, **kwargs)
        assert not isinstance(rule, decompose)
        result = rule(op, *unwrapped, **unwrapped_kwargs)
    if result is not NotImplemented and torch.Tag.inplace in op.tags:
        return args[0]
    return _wrap(result, level)


def _wrap(result: Any, level: int) -> Any:
    if isinstance(result, Tensor):
        return _functorch._add_batch_dim(result, 0, level)
    if isinstance(result, Batched):
        if result.bdim is None:
            return result.value
        return _functorch._add_batch_dim(result.value, result.bdim, level)
    if isinstance(result, tuple | list):
        return tuple(_wrap(item, level) for item in result)
    return result
