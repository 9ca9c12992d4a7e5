"""Asks the dispatcher about an op's schema and kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

_COMPOSITE = "CompositeImplicitAutograd"


def find(name: str) -> OpOverload | None:
    """Finds an op by the dispatcher's name for it, such as "aten::add.Tensor" or "aten::sin"."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    found = getattr(getattr(torch.ops, namespace, None), packet, None)
    found = getattr(found, overload or "default", None)
    return found if isinstance(found, OpOverload) else None


def all_names() -> list[str]:
    return torch._C._dispatch_get_all_op_names()


def has_kernel(name: str, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(name, key))


def is_composite(name: str) -> bool:
    """Returns whether torch defines the op by others, into which `grad` and `jvp` take it apart."""
    return has_kernel(name, _COMPOSITE) and not has_kernel(name, "CPU")


def is_looped(name: str) -> bool:
    """Returns whether stock's vmap has no rule for the op. Ask while our rules are off."""
    keys = "FuncTorchBatched", "FuncTorchBatchedDecomposition"
    return not any(has_kernel(name, key) for key in keys)


def argument_types(op: OpOverload) -> list[str]:
    """Returns names such as "Tensor", "Optional[Tensor]" or "List[int]"."""
    return [str(argument.type) for argument in op._schema.arguments]


def result_types(op: OpOverload) -> list[str]:
    return [str(result.type) for result in op._schema.returns]


def composite_kernel(op: OpOverload) -> Callable[..., Any]:
    """Returns torch's C++ definition. `op.decompose` changes once torch._decomp is imported."""
    key = getattr(torch._C.DispatchKey, _COMPOSITE)

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():  # A mode would call the op again, from the top.
            return op._op_dk(key, *args, **kwargs)

    return run


@functools.cache
def argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


@functools.cache
def argument_position(op: OpOverload, name: str) -> int:
    return argument_names(op).index(name)


def overloads(packet: Any) -> list[OpOverload]:
    return [getattr(packet, name) for name in packet.overloads()]


@functools.cache
def with_generator(op: OpOverload) -> OpOverload | None:
    """Finds the overload that takes the same arguments and a generator. It may be `op` itself."""
    others = lambda op: [(x.name, x.type) for x in op._schema.arguments if x.name != "generator"]
    twins = (x for x in overloads(op.overloadpacket) if "generator" in argument_names(x))
    return next((x for x in twins if others(x) == others(op)), None)


def aliases_an_argument(op: OpOverload) -> bool:
    """Returns whether the op writes to an argument or gives a view of one."""
    return any(argument.alias_info for argument in op._schema.arguments)


def forget_kernels(op: OpOverload) -> None:
    """Clears the cache of kernels that tracing keeps, as it dispatches in Python."""
    op._dispatch_cache.clear()
