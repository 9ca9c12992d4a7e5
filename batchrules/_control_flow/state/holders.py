"""The kinds of Python value that hold others, and how to reach what they hold."""

import enum
import functools
import itertools
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from batchrules._core import storages

# An attribute that holds more values than this, at any depth, is taken to be data and not state.
MOST_VALUES = 2000
# These modules have classes that hold whatever they are given, such as Namespace and UserDict.
_OF_VALUES = "argparse", "collections", "torch.distributions"


class Kind(enum.Enum):
    DICT = enum.auto()
    SEQUENCE = enum.auto()  # a list, a set or a deque
    TUPLE = enum.auto()
    ARRAY = enum.auto()
    TENSOR = enum.auto()
    MODULE = enum.auto()
    OBJECT = enum.auto()  # of the user's, or of another library


def is_users(cls: type) -> bool:
    """Whether it is neither torch's nor of Python's library."""
    package = str(cls.__module__).partition(".")[0]
    return package != "torch" and package not in sys.stdlib_module_names


def _classify(cls: type) -> Kind | None:
    array = getattr(sys.modules.get("numpy"), "ndarray", ())
    bases: list[Any] = [dict, (list, set, deque), tuple, array, Tensor, nn.Module, SimpleNamespace]
    for kind, base in zip(Kind, bases, strict=True):
        if issubclass(cls, base):
            return kind
    # An object of torch or of Python's library, such as a logger, keeps only its own state.
    if not (is_users(cls) or str(cls.__module__).startswith(_OF_VALUES)) or issubclass(cls, type):
        return None
    return Kind.OBJECT if cls.__dictoffset__ or _slots(cls) else None


# Takes a class. None stands for a value that holds no state.
kind_of: Callable[[type], Kind | None] = functools.lru_cache(maxsize=1024)(_classify)


def _slots(cls: type) -> list[str]:
    members = itertools.chain.from_iterable(vars(base).items() for base in cls.__mro__)
    return [name for name, member in members if type(member).__name__ == "member_descriptor"]


class Attributes(MutableMapping[str, Any]):
    """Attributes that are in no `__dict__`, as a mapping."""

    def __init__(self, owner: Any, names: Sequence[str]) -> None:
        self.owner, self._names = owner, names

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in self._names if name in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        try:
            return getattr(self.owner, name)
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self.owner, name)


class ClassAttributes(Attributes):
    """Those that a class itself defines."""

    def __init__(self, owner: type) -> None:
        self.owner = owner

    def __iter__(self) -> Iterator[str]:
        return iter(list(vars(self.owner)))

    def __getitem__(self, name: str) -> Any:
        return vars(self.owner)[name]

    def values(self) -> Any:
        return vars(self.owner).values()


def attributes_of(value: Any) -> MutableMapping[str, Any]:
    return vars(value) if type(value).__dictoffset__ else Attributes(value, _slots(type(value)))


def has_hook_ids(holder: Any) -> bool:
    """A module keeps its hooks by numbers that differ from one pass to the next."""
    if type(holder) is not OrderedDict:
        return False
    return all(type(key) is int and not isinstance(x, Tensor) for key, x in holder.items())


def name_of(roots: list[nn.Module], target: Any, key: Any = None) -> str | None:
    """The path from a root to a tensor's memory, to a container, or to a key of one."""
    owner = target.owner if isinstance(target, Attributes) else target
    for path, module in itertools.chain.from_iterable(root.named_modules() for root in roots):
        prefix = path + "." if path else ""
        tables = module._parameters, module._buffers, vars(module)
        if target is module:
            return path or type(module).__name__
        if (
            owner is module
            or any(owner is cls for cls in type(module).__mro__)
            or any(target is table for table in tables)
        ):
            return f"{prefix}{key}"
        for name, value in itertools.chain.from_iterable(table.items() for table in tables):
            if _holds(value, owner, depth=5):
                return prefix + name
    return None


def _holds(value: Any, target: Any, depth: int) -> bool:
    kind = kind_of(type(value))
    if value is target:
        return True
    if kind is Kind.TENSOR and isinstance(target, Tensor):
        return storages.share_memory(value, target)
    if not depth or kind in (None, Kind.ARRAY, Kind.MODULE):
        return False
    if kind in (Kind.OBJECT, Kind.TENSOR) and (value := attributes_of(value)) is target:
        return True
    inside = value.values() if isinstance(value, MutableMapping) else value
    return any(_holds(each, target, depth - 1) for each in itertools.islice(inside, MOST_VALUES))
