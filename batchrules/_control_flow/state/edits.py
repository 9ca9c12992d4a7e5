"""One edit of state, and how to tell whether two passes made the same."""

import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from batchrules._core import attempt, transforms


class Edit(NamedTuple):
    key: Hashable  # equal in passes that edit the same place
    old: Any
    new: Any
    apply: Callable[[], object]
    target: Any  # the tensor or the container that is edited
    name: Any = None  # the key, if that is a dict
    module: weakref.ref[nn.Module] | None = None  # that has the container
    replaces_buffer: bool = False  # or a parameter


def has_state(kind: type) -> bool:
    """Whether its instances keep a model's state in their attributes.

    Those of torch and of Python's library, such as a logger, keep only their own.
    """
    if kind is SimpleNamespace or issubclass(kind, nn.Module):
        return True
    package = str(kind.__module__).partition(".")[0]
    if package == "torch" or package in sys.stdlib_module_names or issubclass(kind, Tensor | type):
        return False
    return kind.__dictoffset__ != 0


def parts(value: Any) -> Iterator[Any]:
    """The value taken apart into tensors, other leaves and marks of its structure."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if isinstance(value, weakref.ref):
            value = value()
        if (inside := _contents(value)) is None:
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            yield type(value), len(inside)
            pending += inside


def _contents(value: Any) -> list[Any] | None:
    if isinstance(value, dict):
        return [*([] if has_hook_ids(value) else value), *value.values()]
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, FunctionType):
        return [value.__code__]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    return [vars(value)] if has_state(type(value)) else None


def has_hook_ids(holder: Any) -> bool:
    """A module keeps its hooks by numbers that differ from one pass to the next."""
    if type(holder) is not OrderedDict:
        return False
    return all(type(key) is int and not isinstance(x, Tensor) for key, x in holder.items())


def tensors_in(value: Any) -> list[Tensor]:
    return [part for part in parts(value) if isinstance(part, Tensor)]


def are_equal(first: Any, second: Any) -> bool:
    a, b = list(parts(first)), list(parts(second))
    return len(a) == len(b) and all(
        x is y or _leaves_equal(x, y) for x, y in zip(a, b, strict=True)
    )


def _leaves_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return have_equal_values(first, second)
    if type(first) is not type(second):
        return False
    if hasattr(first, "tobytes"):  # a NumPy array
        return bool(first.tobytes() == second.tobytes())
    return (first == second) is True or (isinstance(first, float) and repr(first) == repr(second))


def have_equal_values(first: Tensor, second: Tensor) -> bool:
    """NaN equals NaN. Tensors whose values cannot be read count as different."""
    if transforms.is_traced():
        return False
    with attempt.unseen():
        a, b = (transforms.unwrap(x)[0] for x in (first, second))
        if (a.shape, a.dtype, a.device, a.layout) != (b.shape, b.dtype, b.device, b.layout):
            return False
        if a.is_meta:
            return True
        a, b = a.to_dense(), b.to_dense()
        return a.equal(b) or bool(((a == b) | (a.isnan() & b.isnan())).all())
