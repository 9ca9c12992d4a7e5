"""Finds the custom ops that have a kernel in Python, and puts a rule before their autograd.

Torch gives such an op a tangent of zero, and refuses its formula from `register_autograd` under
`grad`. The rule is in custom_formulas.py. Ops come and go at any time, so it is no link of a chain.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._library.autograd import Info, InfoProtocol
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.library import Library

from batchrules._core import custom_formulas, registry, schemas, transforms
from batchrules._core.autocast import autocast_first
from batchrules._core.chains import BEFORE_TRANSFORMS
from batchrules._core.patches import patch
from batchrules._core.plumbing import tensors_in
from batchrules._core.python_kernels import PythonSlot

# `linearize` is a trace and no transform. Its calls pass this key before they reach autograd.
_IN_TRACE = "PythonTLSSnapshot"
_NOT_CUSTOM = "aten", "prims", "batchrules", "_batchrules"
_AUTOGRAD_KEYS = "Autograd", "AutogradCPU", "AutogradCUDA", "CompositeImplicitAutograd"

_installed: dict[str, list[PythonSlot]] = {}  # The key is the op's name.


def _formula(op: OpOverload) -> InfoProtocol | None:
    """Returns what `register_autograd` was given, or None if the op has another autograd kernel.

    Torch keeps it only in the closure of a class that it makes for the op.
    """
    name = f"GeneratedBackwardFor_{op.namespace}_{op._opname}_{op._overloadname}"
    for function in reversed(torch.autograd.Function.__subclasses__()):
        if function.__name__ == name:
            names = inspect.getclosurevars(function.backward).nonlocals
            if "orig_backward" in names:  # The op takes or returns a list.
                names = inspect.getclosurevars(names["orig_backward"]).nonlocals
            if names.get("op") is op:
                return names.get("info")
    has_kernel = any(schemas.has_kernel(op.name(), key) for key in _AUTOGRAD_KEYS)
    return None if has_kernel else Info(None, None)


def _under_transform(op: OpOverload, rule: Any, /, *args: Any, **kwargs: Any) -> Any:
    tensors = tensors_in((args, kwargs)) if transforms.is_differentiated() else []
    if not any(map(transforms.has_derivative, tensors)):
        return NotImplemented
    # A link that comes before the transforms gives the derivative in place of the formula.
    links = registry.chain(op.name()) if registry.is_enabled() else []
    has_intercept = any(BEFORE_TRANSFORMS in link.kernels for link in links)
    return NotImplemented if has_intercept else rule(*args, **kwargs)


def _under_linearize(op: OpOverload, rule: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not transforms.is_linearized() or transforms.kinds():
        return NotImplemented
    tangents = (forward_ad.unpack_dual(x).tangent for x in tensors_in((args, kwargs)))
    return rule(*args, **kwargs) if any(x is not None for x in tangents) else NotImplemented


def _install(name: str) -> None:
    """Replaces the op's rule, if it has one, since the op may have been defined anew."""
    _remove(name)
    op = schemas.find(name)
    if op is None or (formula := _formula(op)) is None:
        return
    rule = autocast_first(op, functools.partial(custom_formulas.differentiable_call, op, formula))
    _installed[name] = [
        PythonSlot(op, key, functools.partial(run, op, rule), __name__)
        for key, run in ((BEFORE_TRANSFORMS, _under_transform), (_IN_TRACE, _under_linearize))
    ]
    for slot in _installed[name]:
        slot.install()


def _remove(name: str) -> None:
    for slot in _installed.pop(name, ()):
        slot.remove()


def _is_custom_kernel(namespace: str, key: str) -> bool:
    return namespace not in _NOT_CUSTOM and not key.startswith(("Meta", "FuncTorch", _IN_TRACE))


def _impl(
    stock: Callable[..., None],
    library: Library,
    /,
    op_name: OpOverload | str,
    fn: Any,
    dispatch_key: str = "",
    **options: Any,
) -> None:
    stock(library, op_name, fn, dispatch_key, **options)
    if _is_custom_kernel(library.ns, dispatch_key or library.dispatch_key):
        name = op_name if isinstance(op_name, str) else op_name.name()
        _install(f"{library.ns}::{name.rpartition('::')[2]}")


def _switch(on: bool) -> None:
    for name in list(_installed):
        _remove(name)
    entries = torch.library._impls.copy() if on else ()
    kernels = [x.split("/") for x in entries if not x.startswith(("aten/", "prims/"))]
    for name in {f"{space}::{op}" for space, op, key in kernels if _is_custom_kernel(space, key)}:
        _install(name)


@contextlib.contextmanager
def differentiated() -> Iterator[None]:
    """With the rules off, keeps these derivatives on. Stock's zeros are no reference for a test."""
    _switch(True)
    try:
        yield
    finally:
        _switch(registry.is_enabled())


registry.followers.append(_switch)
patch(Library, "impl", _impl)
