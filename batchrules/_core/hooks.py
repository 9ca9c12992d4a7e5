"""Ways to see a call before torch does."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._ops import OpOverload

_C: Any = torch._C  # its stubs lack some of the names used here

# Torch has no use for this key. It comes before the transforms, and other ops fall through it.
_KEY_NAME = "TESTING_ONLY_GenericWrapper"
_KEY = _C._parse_dispatch_key(_KEY_NAME)
_KEYS = _C.DispatchKeySet(_KEY)
_library = torch.library.Library("aten", "IMPL")


def skip_in_higher_order_ops(key_name: str) -> None:
    """These ops, `autograd.Function` among them, dispatch in Python and raise at an unknown key."""
    key = _C._parse_dispatch_key(key_name)
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for op in torch._ops._higher_order_ops.values():
        op.fallthrough(key)


skip_in_higher_order_ops(_KEY_NAME)


def hook_ops(ops: Iterable[OpOverload], hook: Callable[..., Any]) -> None:
    """Has `hook(op, *args, **kwargs)` run in place of each op, inside `ops_hooked()` alone."""

    def kernel(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        with _C._ExcludeDispatchKeyGuard(_KEYS):
            return hook(op, *args, **kwargs)

    for op in ops:
        _library.impl(op, functools.partial(kernel, op), _KEY_NAME)


def ops_hooked() -> Any:
    """A block in which this thread calls the hooks of `hook_ops`."""
    return _C._IncludeDispatchKeyGuard(_KEY)


def ops_are_hooked() -> bool:
    """True inside `ops_hooked()`, but not inside an op that a hook has passed on."""
    included = _C._dispatch_tls_is_dispatch_key_included(_KEY)
    return bool(included and not _C._dispatch_tls_is_dispatch_key_excluded(_KEY))


# The active `TorchFunctionMode`s, from the outermost in.
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
# A block in which no mode and no subclass sees a call through `__torch_function__`.
without_overrides = _C.DisableTorchFunction


class BatchedMethod:
    """Replaces a method of `Tensor` that dispatches no op, for tensors inside a transform alone.

    Dynamo reads the class's dict, and refuses a method there that is not torch's own. So this
    object also stands in for the original, with its type, equality and attributes.
    """

    def __init__(self, name: str, replacement: Callable[..., Any]) -> None:
        self._name, self._replacement = name, replacement
        self._original = getattr(_C.TensorBase, name)

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is not None and _functorch.is_functorch_wrapped_tensor(tensor):
            return functools.partial(self._replacement, tensor)
        if tensor is None and torch._guards.TracingContext.try_get():
            return self  # so that a traced `func is Tensor.tolist` finds one object on both sides
        return self._original.__get__(tensor, owner)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._original(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def switch(self, on: bool) -> None:
        """Leaves the method alone if someone else has replaced it."""
        current = vars(Tensor).get(self._name)
        if on and current is None:
            setattr(Tensor, self._name, self)
        elif not on and current is self:
            delattr(Tensor, self._name)


def compiles_one_graph() -> bool:
    """While Dynamo traces: whether a graph break is an error, as with `fullgraph=True`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().one_graph)


# As `torch.compiler.assume_constant_result`, which would import the compiler.
vars(compiles_one_graph)["_dynamo_marked_constant"] = True


def never_compiled(func: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, without the second that importing the compiler takes."""

    @functools.wraps(func)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(func)(*args, **kwargs)
        before = _C._dynamo.eval_frame.set_eval_frame(None)
        try:
            return func(*args, **kwargs)
        finally:
            _C._dynamo.eval_frame.set_eval_frame(before)

    return run


class Patch:
    """Replaces a function of torch's by `replacement(original, *args, **kwargs)` while it is on.

    `owner` is a module, a class or a dict. If this version of torch lacks the name, or someone else
    has replaced the function since, it is left alone.
    """

    def __init__(self, owner: Any, name: Any, replacement: Callable[..., Any]) -> None:
        is_table = isinstance(owner, dict)
        self._entries = owner if is_table else vars(owner)
        self._set = owner.__setitem__ if is_table else functools.partial(setattr, owner)
        self._name, self._original = name, self._entries.get(name)

        @functools.wraps(self._original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(self._original, *args, **kwargs)

        self._patched = patched

    def switch(self, on: bool) -> None:
        if self._original and self._entries[self._name] in (self._original, self._patched):
            self._set(self._name, self._patched if on else self._original)
