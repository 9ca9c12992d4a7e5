"""Looks inside the Python values that a module can hold, and compares them."""

import functools
import gc
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from types import FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from batchrules._core import transforms, watch

# The classes of these modules hold whatever they are given, as Namespace and UserDict do.
_HOLD_USERS_VALUES = "argparse", "collections", "torch.distributions"


def is_users(cls: type) -> bool:
    """Returns whether a class comes from neither torch nor Python's library."""
    package = str(cls.__module__).partition(".")[0]
    return package != "torch" and package not in sys.stdlib_module_names


def _classify(cls: type) -> str | None:
    bases: dict[str, Any] = {
        "container": (dict, list, set, deque),
        "tuple": tuple,
        "array": getattr(sys.modules.get("numpy"), "ndarray", ()),
        "tensor": Tensor,
        "module": nn.Module,
        "object": SimpleNamespace,
    }
    for kind, base in bases.items():
        if issubclass(cls, base):
            return kind
    # Any other object of torch or of Python's library, such as a logger, is no part of a model.
    counts = is_users(cls) or str(cls.__module__).startswith(_HOLD_USERS_VALUES)
    has_attributes = cls.__dictoffset__ or _slots(cls)
    return "object" if counts and has_attributes and not issubclass(cls, type) else None


# Maps a class to a key of `bases` above, or to None if its instances hold no state.
kind_of: Callable[[type], str | None] = functools.lru_cache(maxsize=1024)(_classify)


def _slots(cls: type) -> list[str]:
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return [name for name, member in members if type(member) is MemberDescriptorType]


def attributes_of(value: Any) -> dict[str, Any]:
    """Copies an object's `__dict__`, or its slots if it has none."""
    if type(value).__dictoffset__:
        return dict(vars(value))
    return {name: getattr(value, name) for name in _slots(type(value)) if hasattr(value, name)}


def is_hook_table(value: Any) -> bool:
    """Recognises a module's table of hooks, whose keys differ from one pass to the next."""
    if type(value) is not OrderedDict:
        return False
    return all(type(key) is int and not isinstance(x, Tensor) for key, x in value.items())


def _parts(value: Any) -> Iterator[Any]:
    """Takes a value apart into its leaves, and the type and length of all that holds them."""
    pending, seen = [value], {}
    while pending:
        value = pending.pop()
        if isinstance(value, weakref.ref):
            value = value()
        if (children := _children(value)) is None:
            yield value
        elif id(value) not in seen:
            seen[id(value)] = value  # Holding the value keeps its id from being used again.
            yield type(value), len(children)
            pending += children


def _children(value: Any) -> list[Any] | None:
    if isinstance(value, dict):
        return [*([] if is_hook_table(value) else value), *value.values()]
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, *gc.get_referents(*value.__closure__ or ())]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    return [attributes_of(value)] if kind_of(type(value)) in ("module", "object") else None


def tensors_in(value: Any) -> list[Tensor]:
    return [part for part in _parts(value) if isinstance(part, Tensor)]


def are_equal(first: Any, second: Any) -> bool:
    """Compares at any depth. NaN equals NaN, and tensors that cannot be read count as unequal."""
    a, b = list(_parts(first)), list(_parts(second))
    return len(a) == len(b) and all(map(_leaves_equal, a, b))


def _leaves_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return not transforms.is_traced() and _tensors_equal(first, second)
    if type(first) is not type(second):
        return False
    if hasattr(first, "tobytes"):  # It is a NumPy array.
        return bool(first.tobytes() == second.tobytes())
    return (first == second) is True or (isinstance(first, float) and repr(first) == repr(second))


def _tensors_equal(first: Tensor, second: Tensor) -> bool:
    with watch.unseen():
        a, b = (transforms.unwrap(x)[0] for x in (first, second))
        if (a.shape, a.dtype, a.device, a.layout) != (b.shape, b.dtype, b.device, b.layout):
            return False
        if a.is_meta:
            return True
        a, b = a.to_dense(), b.to_dense()
        return a.equal(b) or bool(((a == b) | (a.isnan() & b.isnan())).all())
