"""Keeps `x[mask]` in one batch when the examples select different numbers of elements.

The result stays padded to the longest, with each example's count beside it. The functions listed
here work on that. Any other use, even a look at its shape, splits the batch by the counts.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

from batchrules._control_flow.agreement import agreed_int, attempt_at
from batchrules._core import overrides, transforms, watch

_COUNT = "how many elements a mask selects"


class Ragged(Tensor):
    """Stands for the first `count` rows of `padded`. The others are junk, and get no gradient."""

    padded: Tensor
    count: Tensor  # It is 0-d.
    level: int  # The transform at this level was the innermost when the tensor was made.

    @staticmethod
    def __new__(cls, padded: Tensor, count: Tensor) -> "Ragged":
        self: Ragged = overrides.opaque_tensor(cls, padded)
        self.padded, self.count, self.level = padded, count, transforms.current_level()
        return self

    def unpadded(self) -> Tensor:
        return self.padded[: agreed_int(self.count, _COUNT)]

    def is_real(self) -> Tensor:
        """Returns a mask of the rows that are no padding, which broadcasts against `padded`."""
        rows = torch.arange(len(self.padded), device=self.padded.device)
        return (rows < self.count).view(-1, *[1] * (self.padded.dim() - 1))

    def filled(self, value: int) -> Tensor:
        """Sets the padding to `value`. Not even a NaN gradient goes back through those rows."""
        return self.padded.masked_fill(~self.is_real(), value)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ATTRIBUTES:
            return func(args[0].padded)
        handler = _handlers().get(func)
        ragged = [x for x in (*args, *kwargs.values()) if isinstance(x, Ragged)]
        # A custom Function runs at a lower level, where autograd would lose track of `padded`.
        usable = ragged and all(x.level == transforms.current_level() for x in ragged)
        if handler and usable and "out" not in kwargs and _have_one_count(ragged):
            result = handler(func, ragged[0], *args, **kwargs)
            if result is not NotImplemented:
                return result
        return _call_unpadded(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _call_unpadded(func, args, kwargs or {})


def _call_unpadded(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = pytree.tree_map_only(Ragged, Ragged.unpadded, (args, kwargs))
    return func(*args, **kwargs)


def _holds_in_every_example(condition: Tensor) -> bool:
    values, _ = transforms.unwrap(condition)
    with transforms.outside_transforms():
        return bool(values.all())


def _have_one_count(tensors: list[Ragged]) -> bool:
    count = tensors[0].count
    return all(x.count is count or _holds_in_every_example(x.count == count) for x in tensors)


def _select(input: Tensor, mask: Tensor, flatten: bool) -> Ragged | None:
    """Runs `input[mask]`, or `masked_select` with `flatten`. None leaves the call to torch."""
    levels = transforms.batch_levels(mask)
    if not all(map(attempt_at, levels)) or transforms.is_traced():
        return None
    if input.layout != torch.strided or input.device != mask.device or mask.is_meta:
        return None
    if max(levels) > transforms.current_level() or type(input) not in (Tensor, torch.nn.Parameter):
        return None
    if flatten:
        input, mask = torch.broadcast_tensors(input, mask)
    if mask.dim() == 0 or mask.shape != input.shape[: mask.dim()]:
        return None
    count = mask.sum()
    counts, _ = transforms.unwrap(count)
    with transforms.outside_transforms():
        fewest, most = torch.stack(counts.aminmax()).tolist() if counts.numel() else (0, 0)
    if fewest == most:
        return None
    places = mask.flatten().nonzero_static(size=most, fill_value=0).squeeze(1)
    # The backward pass of index_select would forbid a later edit of the input.
    return Ragged(input.flatten(0, mask.dim() - 1)[places], count)


def _pointwise(func: Any, first: Ragged, /, *args: Any, **kwargs: Any) -> Any:
    """Sets the padding of every operand to 1, so that no gradient leaves it, finite or not."""
    rank, real = first.padded.dim(), first.is_real()

    def fits(operand: Any) -> bool:
        if isinstance(operand, Ragged):
            return operand.padded.dim() == rank
        if isinstance(operand, Tensor):
            return operand.dim() < rank or (operand.dim() == rank and len(operand) == 1)
        return True

    def fill(operand: Any) -> Any:
        if isinstance(operand, Ragged):
            return operand.filled(1)
        if not isinstance(operand, Tensor) or not (
            operand.is_floating_point() or operand.is_complex()
        ):
            return operand
        if operand.dim() == 0:  # Once it has a dim, it would count for more in type promotion.
            operand = operand.to(real.device, torch.result_type(first.padded, operand))
        return torch.where(real, operand, operand.new_ones(()))

    if kwargs.get("inplace") or not all(map(fits, (*args, *kwargs.values()))):
        return NotImplemented
    result = func(*map(fill, args), **{name: fill(value) for name, value in kwargs.items()})
    return result if result is NotImplemented else Ragged(result, first.count)


def _convert(func: Any, first: Ragged, /, self: Any, *args: Any, **kwargs: Any) -> Any:
    if self is not first or any(isinstance(x, Ragged) for x in (*args, *kwargs.values())):
        return NotImplemented
    return Ragged(func(first.padded, *args, **kwargs), first.count)


def _linear(func: Any, first: Ragged, /, *args: Any, **kwargs: Any) -> Any:
    if first.padded.dim() < 2 or not args or args[0] is not first:
        return NotImplemented
    zeroed = Ragged(first.filled(0), first.count)
    return _convert(func, zeroed, zeroed, *args[1:], **kwargs)


def _reduce(mean: bool, func: Any, first: Ragged, /, *args: Any, **kwargs: Any) -> Any:
    """Takes the sum or the mean of all elements, or along one dim."""
    dim = args[1] if len(args) > 1 else kwargs.get("dim")
    rank, dtype = first.padded.dim(), first.padded.dtype
    if not args or kwargs.keys() - {"dim", "keepdim"} or not (dim is None or type(dim) is int):
        return NotImplemented
    if dim is not None and dim not in (0, -rank):
        return Ragged(func(first.filled(0), *args[1:], **kwargs), first.count)
    if not mean:
        return func(first.filled(0), *args[1:], **kwargs)
    if not dtype.is_floating_point:
        return NotImplemented
    wide = torch.promote_types(dtype, torch.float)
    total = first.filled(0).sum(*args[1:], **kwargs, dtype=wide)
    width = first.padded.shape[1:].numel() if dim is None else 1
    return (total / (first.count * width)).to(dtype)


def _pointwise_loss(func: Any, first: Ragged, /, *args: Any, **kwargs: Any) -> Any:
    """torch.nn.functional passes the input and the target by position, and the rest by name."""
    reduction = kwargs.get("reduction")
    if len(args) != 2 or not all(isinstance(x, Ragged) for x in args) or _is_legacy(kwargs):
        return NotImplemented
    if reduction not in ("none", "sum", "mean") or kwargs.get("weight") is not None:
        return NotImplemented
    losses = _pointwise(func, first, *args, **{**kwargs, "reduction": "none"})
    return (
        losses if losses is NotImplemented or reduction == "none" else getattr(losses, reduction)()
    )


def _class_loss(func: Any, first: Ragged, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 2 or not all(isinstance(x, Ragged) for x in args) or _is_legacy(kwargs):
        return NotImplemented
    scores, labels = args
    if labels.padded.dtype != torch.long or scores.padded.dim() != labels.padded.dim() + 1:
        return NotImplemented
    losses = func(scores.filled(0), labels.filled(kwargs["ignore_index"]), **kwargs)
    return Ragged(losses, first.count) if losses.dim() else losses


def _is_legacy(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("size_average") is not None or kwargs.get("reduce") is not None


def _ctc_loss(func: Any, first: Ragged, /, *args: Any, **kwargs: Any) -> Any:
    """Turns concatenated targets into padded ones, of shape (N, S)."""
    if len(args) < 4 or [x is first for x in args[:4]] != [False, True, False, False]:
        return NotImplemented
    log_probs, _, _, lengths = args[:4]
    if log_probs.dim() != 3 or first.padded.dim() != 1 or not isinstance(lengths, Tensor):
        return NotImplemented
    lengths = lengths.to(first.padded.device).flatten()
    if lengths.is_floating_point() or not _holds_in_every_example(lengths.sum() == first.count):
        return NotImplemented
    steps = torch.arange(len(first.padded), device=lengths.device)
    places = (lengths.cumsum(0) - lengths)[:, None] + steps
    return func(log_probs, first.padded[places.clamp(0, len(steps) - 1)], *args[2:], **kwargs)


_ATTRIBUTES = {
    Tensor.dim,
    Tensor.is_floating_point,
    *(getattr(Tensor, name).__get__ for name in ("device", "dtype", "ndim", "requires_grad")),
    *(getattr(Tensor, name).__get__ for name in ("is_cpu", "is_cuda", "layout")),
}
_POINTWISE = """
    abs add clamp clamp_max clamp_min clip cos div eq erf exp expm1 ge gelu gt isfinite isinf isnan
    le log log1p log2 log10 logical_and logical_not logical_or logsigmoid lt maximum minimum mul ne
    neg pow reciprocal relu rsqrt sigmoid sign silu sin softplus sqrt square sub tanh
    __and__ __eq__ __invert__ __or__ __pow__ __rdiv__ __rpow__ __rsub__
"""
_CONVERSIONS = "bfloat16 bool clone contiguous cpu detach double float half int long to"
_POINTWISE_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits huber_loss l1_loss mse_loss smooth_l1_loss
"""


@functools.cache
def _handlers() -> dict[Any, Callable[..., Any]]:
    """A handler gets the function, its first `Ragged` and its arguments, and may decline."""

    def each(names: str, *owners: Any) -> list[Any]:
        return [getattr(x, name) for x in owners for name in names.split() if hasattr(x, name)]

    ours = torch.ops.batchrules.ctc_loss, torch.ops.batchrules.ctc_logits_loss
    ctc = F.ctc_loss, torch.ctc_loss, *ours, *(op.default for op in ours)
    return {
        **dict.fromkeys(each(_POINTWISE, Tensor, torch, F), _pointwise),
        **dict.fromkeys(each(_CONVERSIONS, Tensor), _convert),
        **dict.fromkeys(each("sum", Tensor, torch), functools.partial(_reduce, False)),
        **dict.fromkeys(each("mean", Tensor, torch), functools.partial(_reduce, True)),
        **dict.fromkeys(each(_POINTWISE_LOSSES, F), _pointwise_loss),
        **dict.fromkeys((F.cross_entropy, F.nll_loss), _class_loss),
        **dict.fromkeys(ctc, _ctc_loss),
        F.linear: _linear,
    }


watch.on_mask_selection(_select)
