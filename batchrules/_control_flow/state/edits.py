"""One edit of state, and how to tell whether two passes made the same."""

import functools
import gc
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from batchrules._control_flow.state.holders import Kind, attributes_of, has_hook_ids, kind_of
from batchrules._core import attempt, transforms

ABSENT = object()  # the value of a key that a dict lacks


class Edit(NamedTuple):
    key: Hashable  # equal in passes that edit the same place
    old: Any
    new: Any
    apply: Callable[[], object]
    target: Any  # the tensor or the container that is edited
    name: Any = None  # the key, if that is a dict
    module: weakref.ref[nn.Module] | None = None  # that has the container


def only_fills(edit: Edit) -> bool:
    """Whether it sets what was not set, as a cache does, or a model that installs its hooks."""
    return edit.old is None or edit.old is ABSENT or (has_hook_ids(edit.target) and not edit.old)


def parts(value: Any) -> Iterator[Any]:
    """The value taken apart into tensors, other leaves and marks of its structure."""
    pending, seen = [value], {}
    while pending:
        value = pending.pop()
        if isinstance(value, weakref.ref):
            value = value()
        if (inside := _contents(value)) is None:
            yield value
        elif id(value) not in seen:
            seen[id(value)] = value  # which keeps its id from being used again
            yield type(value), len(inside)
            pending += inside


def _contents(value: Any) -> list[Any] | None:
    if isinstance(value, dict):
        return [*([] if has_hook_ids(value) else value), *value.values()]
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, *gc.get_referents(*value.__closure__ or ())]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    has_state = kind_of(type(value)) in (Kind.MODULE, Kind.OBJECT)
    return [dict(attributes_of(value))] if has_state else None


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
