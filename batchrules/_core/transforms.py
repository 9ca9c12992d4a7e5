"""Reads the stack of transforms, and the wrappers that they put around a tensor."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch import eager_transforms
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad

from batchrules._core import versions

_C: Any = torch._C  # its stubs lack some of the names used here
_Kind = _functorch.TransformType
_KIND_NAMES = {kind: name for name, kind in _Kind.__members__.items()}  # `.name` is slow
_ENTRY = _C.DispatchKey.FuncTorchDynamicLayerFrontMode
_Mode = _C._TorchDispatchModeKey

# A block in which ops on plain tensors give plain tensors, whatever transforms are active.
outside_transforms = versions.outside_transforms
# Whether a tensor is the wrapper of any transform.
is_wrapped = _functorch.is_functorch_wrapped_tensor
# Whether a tensor is the wrapper of a `grad` or `jvp` that has returned.
has_ended = _C._functorch.is_dead_tensor_wrapper
# Exchanges what two Python objects stand for, and so changes a tensor wherever it is kept.
exchange = _C._swap_tensor_impl
# Torch has one level of forward mode. A compiled graph enters it without telling `forward_ad`,
# whose functions then see no tangent unless they are given the level.
unpack_dual = functools.partial(forward_ad.unpack_dual, level=0)
make_dual = functools.partial(forward_ad.make_dual, level=0)


def _wrappers(tensor: Tensor, sync: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """Each wrapper and the tensor that it holds, starting with the innermost transform's.

    With `sync`, the writes that `functionalize` has put off are applied on the way.
    """
    while is_wrapped(tensor):
        if sync and _functorch.is_functionaltensor(tensor):
            torch._sync(tensor)
        wrapper, tensor = tensor, _functorch.get_unwrapped(tensor)
        yield wrapper, tensor


def _stack() -> list[_Kind]:
    return [interpreter.key() for interpreter in _functorch.get_interpreter_stack() or ()]


def unwrap(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """The plain tensor inside all wrappers, and the levels of the vmaps that batch it.

    The levels go from the outermost in, and the result has a leading dim for each. It is a view
    that autograd does not know of. Work on it inside `outside_transforms()`.
    """
    dims: list[int] = []
    levels: list[int] = []
    for wrapper, inner in _wrappers(tensor, True):
        if (bdim := _functorch.maybe_get_bdim(wrapper)) != -1:
            dims = [bdim, *(dim + (dim >= bdim) for dim in dims)]
            levels.insert(0, _functorch.maybe_get_level(wrapper))
        tensor = inner
    with outside_transforms():
        front = list(range(len(dims)))
        plain = tensor.data if tensor.requires_grad or _is_in_forward_ad() else tensor
        return plain if dims == front else plain.movedim(dims, front), levels


def inside_level(tensor: Tensor, level: int) -> Tensor:
    """The tensor without the wrappers of the transforms that are inside `level`, or have ended."""
    wrappers = _wrappers(tensor, True)
    while is_inside(tensor, level):
        _, tensor = next(wrappers)
    return tensor


def is_inside(tensor: Tensor, level: int) -> bool:
    """Whether it is the wrapper of a transform that is inside `level`, or has ended."""
    return _functorch.maybe_get_level(tensor) > level or has_ended(tensor)


def as_constant(tensor: Tensor, level: int) -> Tensor:
    """A new tensor without the wrappers of the transforms that are inside `level`, or have ended.

    Where one of those is a vmap, it holds the first example's values. None of them may be active.
    """
    dims = []
    for wrapper, inner in _wrappers(tensor, True):
        if not is_inside(wrapper, level):
            break
        if _functorch.is_batchedtensor(wrapper):
            dims.append(_functorch.maybe_get_bdim(wrapper))
        tensor = inner
    for dim in reversed(dims):
        tensor = tensor.select(dim, 0).clone()
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach()


def batch_levels(tensor: Tensor) -> set[int]:
    """The levels of the vmaps that batch it."""
    levels = set()
    for wrapper, _ in _wrappers(tensor, False):
        if _functorch.is_batchedtensor(wrapper):
            levels.add(_functorch.maybe_get_level(wrapper))
    return levels


def batches_and_derivative(tensor: Tensor) -> tuple[tuple[tuple[int, int], ...], int]:
    """The level and batch size of each vmap that batches it, innermost first, and the level of the
    innermost transform that differentiates it, or 0.
    """
    batches: tuple[tuple[int, int], ...] = ()
    differentiated_at = 0
    for wrapper, inner in _wrappers(tensor, False):
        level = _functorch.maybe_get_level(wrapper)
        if (bdim := _functorch.maybe_get_bdim(wrapper)) != -1:
            batches += ((level, inner.shape[bdim]),)
        elif not differentiated_at and (
            wrapper.requires_grad or (level, _Kind.Jvp) in enumerate(_stack(), 1)
        ):
            differentiated_at = level
    return batches, differentiated_at


def tangent_of(tensor: Tensor) -> Tensor | None:
    """In a `differentiate_as`: its tangent in the innermost forward mode that has one.

    The tangent is a constant to the transforms inside that one, but not to those outside.
    """
    stack, by_forward_ad = _stack(), _is_in_forward_ad()
    passed: list[tuple[Any, ...]] = []
    for layer in (tensor, *(inner for _, inner in _wrappers(tensor, False))):
        level, bdim = max(_functorch.maybe_get_level(layer), 0), _functorch.maybe_get_bdim(layer)
        kind = stack[level - 1] if 0 < level <= len(stack) else None
        is_plain = not is_wrapped(layer)
        if kind == _Kind.Jvp or (by_forward_ad and (kind == _Kind.Grad or is_plain)):
            # The innermost transform has already been entered, but an outer one has not.
            entering = _C._SetExcludeDispatchKeyGuard(_ENTRY, level == len(stack))
            with inner_transforms_hidden(level), entering:
                tangent = unpack_dual(layer).tangent
            if tangent is not None:
                for wrap, *where in reversed(passed):
                    tangent = wrap(tangent, *where)
                return tangent
        if bdim != -1:
            passed.append((_functorch._add_batch_dim, bdim, level))
        elif kind in (_Kind.Grad, _Kind.Jvp):
            passed.append((_functorch._wrap_for_grad, level))
    return None


def tracked_by_level(tensor: Tensor) -> dict[int, Tensor]:
    """The tensor as it is seen by each transform that records its gradient."""
    wrappers = (wrapper for wrapper, _ in _wrappers(tensor, False))
    return {_functorch.maybe_get_level(x): x for x in wrappers if x.requires_grad}


@contextlib.contextmanager
def inner_transforms_hidden(level: int) -> Iterator[None]:
    """A block in which the transform at `level` is the innermost, or none is active for 0."""
    layers = [_functorch.pop_dynamic_layer_stack() for _ in range(level, current_level())]
    try:
        with versions.leaving_rule():
            yield
    finally:
        for layer in reversed(layers):
            _functorch.push_dynamic_layer_stack(layer)


def is_constant(*tensors: Tensor) -> bool:
    """Whether no transform wraps these and no derivative of them is being recorded.

    A rule may then use ops that have no derivative or no batch rule.
    """
    return forward_ad._current_level < 0 and not any(
        is_wrapped(tensor) or (tensor.requires_grad and torch.is_grad_enabled())
        for tensor in tensors
    )


def may_need_gradient(tensor: Tensor) -> bool:
    """Whether it requires grad under any transform, or outside them all."""
    return tensor.requires_grad or any(inner.requires_grad for _, inner in _wrappers(tensor, False))


def has_derivative(tensor: Tensor) -> bool:
    """Whether it requires grad, or has a tangent, under one of the transforms."""
    stack = _stack()
    for wrapper, _ in _wrappers(tensor, False):
        level = _functorch.maybe_get_level(wrapper)
        if wrapper.requires_grad:
            return True
        if 0 < level <= len(stack) and stack[level - 1] == _Kind.Jvp:
            with inner_transforms_hidden(level):
                if forward_ad.unpack_dual(wrapper).tangent is not None:
                    return True
    return False


def is_recorded(tensor: Tensor) -> bool:
    """Whether plain autograd, outside all transforms, tracks it."""
    for _, inner in _wrappers(tensor, False):
        tensor = inner
    return tensor.requires_grad


def edit_count(tensor: Tensor) -> int:
    """Goes up with each edit in place, under any transform. Inference mode counts none."""
    for _, inner in _wrappers(tensor, False):
        tensor = inner
    return 0 if tensor.is_inference() else tensor._version


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can branch on its values without waiting for a device or breaking a trace."""
    return tensor.is_cpu and not _C._len_torch_dispatch_stack()


def as_example(batch: Tensor, bdim: int) -> Tensor:
    """Inside a batch rule, wraps a tensor again, so that it looks as it does to one example."""
    return _functorch._add_batch_dim(batch, bdim, _functorch.current_level())


def kinds() -> list[str]:
    """The active transforms from the outermost in: "Vmap", "Grad", "Jvp" or "Functionalize".

    The one at index i has level i + 1.
    """
    return [_KIND_NAMES[kind] for kind in _stack()]


def _is_in_forward_ad() -> bool:
    """Whether forward mode is active that is not `jvp`'s, as under `torch.func.linearize`."""
    return forward_ad._current_level >= 0 and not eager_transforms.JVP_NESTING


def derivative_kinds() -> list[str]:
    """In a `differentiate_as`: the "Grad" and "Jvp" of `kinds`, after a "Jvp" for `forward_ad`."""
    found = [kind for kind in kinds() if kind in ("Grad", "Jvp")]
    return ["Jvp", *found] if _is_in_forward_ad() or not found else found


def is_vmapped() -> bool:
    """Whether a vmap is active, even with other transforms inside it."""
    return _Kind.Vmap in _stack()


def is_transformed() -> bool:
    """Whether any transform is active, or plain forward mode."""
    return _functorch.peek_interpreter_stack() is not None or forward_ad._current_level >= 0


def is_differentiated() -> bool:
    """Whether `grad`, `jvp` or one of their kin is active, or plain forward mode."""
    return forward_ad._current_level >= 0 or any(x in (_Kind.Grad, _Kind.Jvp) for x in _stack())


def is_traced() -> bool:
    """Whether a graph is being recorded, in which a value read now would become a constant."""
    return (
        _C._get_dispatch_mode(_Mode.PROXY) is not None
        or _C._get_dispatch_mode(_Mode.FAKE) is not None
        or _C._is_tracing()
        or _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch)
    )


def is_linearized() -> bool:
    """Whether forward mode is being traced, as it is by `linearize`."""
    return forward_ad._current_level >= 0 and _C._get_dispatch_mode(_Mode.PROXY) is not None


def has_values(plain: Tensor) -> bool:
    """Whether Python can branch on this unwrapped tensor, if need be by waiting for its device."""
    return not (plain.is_meta or isinstance(plain, FakeTensor) or is_traced())


def current_level() -> int:
    """The level of the innermost transform, or 0."""
    return _functorch.maybe_current_level() or 0


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two of its elements may share memory."""
    plain, _ = unwrap(tensor)
    reach = 0
    for stride, size in sorted(zip(plain.stride(), plain.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


without_autocast = _C._DisableAutocast
