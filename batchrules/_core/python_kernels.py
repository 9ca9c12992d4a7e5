"""Puts a Python function in the dispatcher, before an op's present kernel.

Under a dispatch mode, or for a subclass, torch runs the Python kernel that was registered last for
an op and key, whichever one was called, and even if that one has been removed. So each function of
ours is the only kernel of a proxy op with the same schema, to which C++ passes the op's calls.
"""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKeySet
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode

from batchrules._core import slots

_C: Any = torch._C  # its stubs lack some of the names used here
_key = functools.cache(_C._dispatch_key_parse)
_TRACER = _key("Tracer")
_proxies: Any = torch.library.Library("_batchrules_proxies", "IMPL")
_numbers = itertools.count()


class PythonSlot(slots.Slot):
    """`run` takes the op's arguments. If it declines, the kernel below this slot gets the call.

    Slots that are installed together on one op and key must differ in `place`.
    """

    def __init__(
        self,
        op: OpOverload,
        key: str,
        run: Callable[..., Any],
        place: Hashable,
        gate: slots.Gate | None = None,
    ) -> None:
        self._run, self._proxy = run, _proxy(op, key, place)
        super().__init__(op.name(), key, self._proxy.name, gate)
        # A composite kernel cannot be asked for by its key, but it is what the CPU runs.
        self._asked = op.name(), _key("CPU" if key == "CompositeImplicitAutograd" else key)

    def install(self) -> None:
        below = _C._dispatch_get_computed_kernel_for_dispatch_key(*self._asked)
        self._proxy.links = self._run, below
        super().install()


class _Proxy:
    links: tuple[Callable[..., Any], Any]  # the function, and the kernel below it

    def __init__(self, op: OpOverload) -> None:
        self._op, self.name = op, f"{_proxies.ns}::kernel{next(_numbers)}"
        slots.define_proxy(op.name(), self.name)
        # Torch's public function adds only checks to this, and takes twice as long.
        _proxies.m.impl(self.name, _key("CPU"), self._kernel, True)

    def _kernel(self, keys: DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        run, below = self.links
        # The dispatcher drops trailing arguments that equal their defaults.
        positional, keyword = _defaults(self._op)
        if torch._C._is_tracing():
            with _C._EnableTorchFunction(), _PlainSizes():
                result = run(*args, *positional[len(args) :], **(keyword | kwargs))
        else:
            result = run(*args, *positional[len(args) :], **(keyword | kwargs))
        return below.call_boxed(keys, *args, **kwargs) if result is NotImplemented else result


@functools.cache
def _proxy(op: OpOverload, key: str, place: Hashable) -> _Proxy:
    """A proxy is never deleted, so the next slot in the same place takes it over."""
    return _Proxy(op)


@functools.cache
def _defaults(op: OpOverload) -> tuple[list[Any], dict[str, Any]]:
    arguments = op._schema.arguments
    return (
        [a.default_value for a in arguments if not a.kwarg_only],
        {a.name: a.default_value for a in arguments if a.kwarg_only},
    )


class _PlainSizes(TorchFunctionMode):
    """Under `jit.trace` a size is a traced tensor, and asking a wrapper for one raises. In this
    block sizes are numbers, as they are to a rule in C++.
    """

    _QUESTIONS = (Tensor.shape.__get__, Tensor.size, Tensor.numel, Tensor.__len__)  # type: ignore[attr-defined]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.contiguous:  # The method would record its wrapper in the trace.
            func = torch.ops.aten.contiguous.default
        if func not in self._QUESTIONS:
            return func(*args, **kwargs or {})
        state = _C._get_tracing_state()
        with _C._SetExcludeDispatchKeyGuard(_TRACER, False):  # Or the next line would raise.
            _C._set_tracing_state(None)
            try:
                return func(*args, **kwargs or {})
            finally:
                _C._set_tracing_state(state)
