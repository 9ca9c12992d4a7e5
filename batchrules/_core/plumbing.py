"""Turns a Python rule into a kernel of the dispatcher, as csrc/core/plumbing.h does in C++."""

import enum
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _ExcludeDispatchKeyGuard, _functorch
from torch._ops import OpOverload

from batchrules._core.transforms import inner_transforms_hidden, inside_level
from batchrules._core.versions import is_in_place

_BATCHED = DispatchKeySet(DispatchKey.FuncTorchBatched)


@dataclass(slots=True)
class Batched:
    """A rule's view of a tensor argument or result, for B examples of shape `(*)`.

    Args:
        value: `(*)` with a dim of size B at `bdim`, or just `(*)` if the examples share it.
        bdim: The batch dim of `value`, or None if the examples share it.
        batch_size: B, which may be 0. A result need not give it.
    """

    value: Tensor
    bdim: int | None
    batch_size: int = 0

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
        """Return `(B, *)`, or `(1, *)` if shared. Dims of size 1 before `*` pad it to `rank`."""
        if self.bdim is None:
            value = self.value.unsqueeze(0)
        else:
            value = self.value.movedim(self.bdim, 0) if self.bdim else self.value
        for _ in range(rank - self.rank):
            value = value.unsqueeze(1)
        return value

    def front(self, rank: int = 0) -> Tensor:
        """Return `aligned(rank)`, with a shared value expanded to `(B, *)` without a copy."""
        value = self.aligned(rank)
        return value.expand(self.batch_size, *value.shape[1:]) if self.bdim is None else value

    def flat(self) -> Tensor:
        """Return `(B, n)`, with each example's n elements in one row."""
        return self.front().reshape(self.batch_size, math.prod(self.shape))


@dataclass(frozen=True)
class decompose:
    """A rule that rewrites the op in others, which vmap then batches by their own rules.

    `fn` takes the op's arguments as one example sees them, and returns its result.
    """

    fn: Callable[..., Any]


@dataclass(frozen=True)
class intercept:
    """A rule like `decompose` that runs before any transform sees the call, even a lone `grad`.

    This is the way to replace a composite op, which `grad` takes apart before vmap sees it. The
    derivative is that of `fn`. If `fn` calls the op itself, it gets the next rule of the chain.
    """

    fn: Callable[..., Any]


class Taken(enum.IntFlag):
    """Derivatives that are taken of a call. The numbers are shared with csrc/core/op_call.h."""

    FORWARD = 1  # The call has a tangent.
    OVER_FORWARD = 2  # The tangent is differentiated, by a transform or by plain autograd.
    OVER_REVERSE = 4  # A transform differentiates the gradient.
    AUTOGRAD_OVER_REVERSE = 8  # Plain autograd records the gradient, and may never use it.
    THIRD_ORDER = 16  # Three or more transforms differentiate the call.


@dataclass(frozen=True)
class differentiate_as:
    """Replaces an op by `fn` where one of the derivatives in `when` is taken under a transform.

    It stands where torch's formula does, so it also meets the calls that composite ops make. Other
    calls never reach Python. `fn` takes the op and then its arguments. It may call the op on
    detached arguments, or return NotImplemented to keep torch's formula.
    """

    fn: Callable[..., Any]
    when: Taken
    stock_fails: str = ""  # If given, this test in csrc/rules/call_tests.cpp must hold too.


# A plain callable is a batch rule: rule(op, *args, **kwargs), with a Batched for each tensor. It
# returns the op's results, each a Batched or a tensor whose first dim is the batch. Any rule may
# return NotImplemented, which leaves the call to the next link of the op's chain.
Entry = Callable[..., Any] | decompose | intercept


@dataclass(frozen=True)
class only_if:
    """A rule for some calls. C++ takes the others past it, which spares them Python's fixed cost.

    A call must meet every condition that is given.
    """

    rule: Entry
    any_of: tuple[str, ...] = ()  # One of these is a batched tensor, or is not 0.0 or False.
    vmapped: bool = False  # A vmap is active, even with other transforms inside it.
    min_elements: int = 0  # Some tensor is this large, counted once for each example.
    stock_fails: str = ""  # The test of this name in csrc/rules/call_tests.cpp holds.


def tensors_in(values: Any) -> list[Tensor]:
    """Lists the tensors among an op's arguments or results, which may be in lists or a dict."""
    if isinstance(values, tuple | list | dict):
        items = values.values() if isinstance(values, dict) else values
        return [x for item in items for x in tensors_in(item)]
    return [values] if isinstance(values, Tensor) else []


class _Running(threading.local):
    now = False


def declining_own_calls(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a rule that comes before the transforms, to decline its own call of the op."""
    running = _Running()

    def run(*args: Any, **kwargs: Any) -> Any:
        if running.now:
            return NotImplemented
        running.now = True
        try:
            return fn(*args, **kwargs)
        finally:
            running.now = False

    return run


def run_batched(
    op: OpOverload, rule: Callable[..., Any] | decompose, /, *args: Any, **kwargs: Any
) -> Any:
    """Runs a rule for the innermost vmap, from the dispatcher's key for batch rules."""
    interpreter = _functorch.peek_interpreter_stack()
    if interpreter is None:
        raise RuntimeError(
            f"{op.name()}: a tensor has escaped from inside a vmap. "
            "Return it from the mapped function instead of storing it."
        )
    if interpreter.key() != _functorch.TransformType.Vmap:
        return NotImplemented  # `torch.tensor` reads a list's items without leaving an inner grad.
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
        if not any_batched:  # Only an outer vmap batches these arguments.
            return op(*args, **kwargs)
        assert not isinstance(rule, decompose)
        result = rule(op, *unwrapped, **unwrapped_kwargs)
    if result is not NotImplemented and is_in_place(op):
        return args[0]
    return _wrap(result, level)


def run_packed(
    op: OpOverload, rule: Callable[..., Any] | decompose, /, *args: Any, **kwargs: Any
) -> Any:
    """Runs a rule that replaces stock's loop, and like that gives each example unbroken memory.

    A rule's result may have the batch dim between an example's dims, where `view` refuses it.
    """
    result = run_batched(op, rule, *args, **kwargs)
    if isinstance(result, tuple | list):
        return tuple(_packed(each, args) for each in result)
    if torch.Tag.pointwise in op.tags and isinstance(result, Tensor):
        # With no argument to ask for an order of dims, the strides of a size-1 dim may give one.
        return _packed(result, args) if any(map(_is_permuted, args)) else result.contiguous()
    return _packed(result, args)


def _packed(x: Any, args: tuple[Any, ...]) -> Any:
    """Copies a batched tensor if there are gaps between an example's elements."""
    if not (isinstance(x, Tensor) and _functorch.is_batchedtensor(x)) or x.is_contiguous():
        return x
    strides = x.stride()
    if sum((size - 1) * step for size, step in zip(x.shape, strides, strict=True)) < x.numel():
        return x
    # The batch dim may have upset the order of the others, which only an argument can ask for.
    if not any(map(_is_permuted, args)):
        return x.clone(memory_format=torch.contiguous_format)
    order = sorted(range(x.dim()), key=lambda dim: -strides[dim])
    packed = x.permute(order).clone(memory_format=torch.contiguous_format)
    return packed.movedim(tuple(range(x.dim())), tuple(order))


def _is_permuted(x: Any) -> bool:
    if not isinstance(x, Tensor) or x.layout != torch.strided:
        return False
    steps = [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1 and step]
    return steps != sorted(steps, reverse=True)


def run_batched_early(
    op: OpOverload, rule: Callable[..., Any], level: int, /, *args: Any, **kwargs: Any
) -> Any:
    """Runs a batch rule for the vmap at `level`, ahead of the transforms inside that vmap.

    Those see nothing of it, so the result has no derivative for them.
    """
    stack = _functorch.get_interpreter_stack()
    batch_size = _functorch.CVmapInterpreterPtr(stack[level - 1]).batchSize()

    def unwrap(arg: Any) -> Any:
        if not isinstance(arg, Tensor):
            return [unwrap(item) for item in arg] if isinstance(arg, list) else arg
        return Batched(*_functorch._unwrap_batched(inside_level(arg, level), level), batch_size)

    unwrapped = [unwrap(arg) for arg in args]
    unwrapped_kwargs = {name: unwrap(arg) for name, arg in kwargs.items()}
    with inner_transforms_hidden(level - 1):
        result = rule(op, *unwrapped, **unwrapped_kwargs)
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
