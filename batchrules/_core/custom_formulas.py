"""Runs a custom op as an `autograd.Function`, which every transform can differentiate.

Its backward is the formula from `register_autograd`. That is linear in the incoming gradient, so
its own gradient gives the tangent.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.autograd_function import WrappedCtx
from torch._library.autograd import InfoProtocol
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from batchrules._core import autograd, schemas, transforms


def differentiable_call(op: OpOverload, formula: InfoProtocol, /, *args: Any, **kwargs: Any) -> Any:
    if schemas.aliases_an_argument(op):
        _NoTangent.apply(op, *pytree.tree_leaves((args, kwargs)))
        return NotImplemented
    leaves, structure = pytree.tree_flatten((args, kwargs))
    call = _FlatCall(op, formula, structure)
    results = _WithFormula.apply(call, *leaves)
    return pytree.tree_unflatten(results, call.result_structure)


def _is_differentiable(x: Any) -> bool:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


def _no_derivative(op: OpOverload, reason: str) -> RuntimeError:
    return RuntimeError(
        f"{op.name()} cannot be differentiated here, as {reason}. Detach its arguments if it is "
        "meant to be constant, or call it from an autograd.Function that has backward and jvp."
    )


class _FlatCall:
    """A `Function` sees no tensor inside a list, so it gets the leaves of arguments and results."""

    result_structure: pytree.TreeSpec  # It is known once the op has run.

    def __init__(self, op: OpOverload, formula: InfoProtocol, structure: pytree.TreeSpec) -> None:
        self.op, self.formula, self._structure = op, formula, structure

    def arguments(self, leaves: Iterable[Any]) -> Any:
        """Returns `(args, kwargs)`."""
        return pytree.tree_unflatten(leaves, self._structure)

    def backward(self) -> Callable[..., Any]:
        if self.formula._backward_fn is None:
            raise _no_derivative(self.op, "it has no formula from register_autograd")
        return self.formula._backward_fn

    def gradients(self, ctx: Any, needs: Sequence[bool], grads: Iterable[Any]) -> list[Any]:
        """Runs the formula on a gradient for each result, and returns one for each argument."""
        given = pytree.tree_unflatten(grads, self.result_structure)
        view = _FormulaContext(ctx, self.arguments(needs)[0])
        found = self.backward()(view, *(given if isinstance(given, tuple) else (given,)))
        found = found if isinstance(found, tuple) else (found,)
        flat: list[Any] = [None] * len(needs)
        # A formula may leave out the last arguments, and may give one None for a whole list.
        for place, grad in zip(self.arguments(range(len(needs)))[0], found, strict=False):
            if grad is not None:
                for index, leaf in zip(*map(pytree.tree_leaves, (place, grad)), strict=True):
                    flat[index] = leaf if needs[index] else None
        return flat


class _FormulaContext(WrappedCtx):
    """The context as a formula expects it, whichever mode is being computed."""

    _pt_reserved_attrs = ("needs_input_grad", "_pt_inner_ctx")

    def __init__(self, ctx: Any, needs: Any) -> None:
        self._pt_inner_ctx, self.needs_input_grad = ctx, needs

    def save_for_backward(self, *tensors: Any) -> None:
        self._pt_inner_ctx.save_for_backward(*tensors)
        self._pt_inner_ctx.save_for_forward(*tensors)

    def set_materialize_grads(self, value: bool) -> None:
        self._wants_zeros = value

    def mark_non_differentiable(self, *results: Tensor) -> None:
        self._constant_ids = {id(result) for result in results}


def _filled(ctx: Any, fill: Callable[..., Tensor]) -> list[Tensor | None]:
    """Makes a gradient with `fill` for each result that is a tensor."""
    return [x and fill(x[0], dtype=x[1], device=x[2]) for x in ctx._result_layouts]


def _ramp(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.linspace(1, 2, math.prod(shape), device=device).to(dtype).view(shape)


def _follows(x: Tensor, leaves: Iterable[Tensor]) -> bool:
    """Returns whether autograd's graph leads from `x` to one of the leaves."""
    nodes: list[Any] = autograd.nodes_behind(x)
    ends = [x, *(node.variable for node in nodes if autograd.is_accumulator(node))]
    return not set(map(id, ends)).isdisjoint(map(id, leaves))


def _is_zero(x: Tensor) -> bool:
    values, _ = transforms.unwrap(x)
    with transforms.outside_transforms():
        return not transforms.is_traced() and not values.any()


class _WithFormula(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(call: _FlatCall, *leaves: Any) -> tuple[Any, ...]:
        args, kwargs = call.arguments(leaves)
        results, call.result_structure = pytree.tree_flatten(call.op(*args, **kwargs))
        return tuple(results)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        call, *leaves = inputs
        ctx._call, ctx._wants_zeros, ctx._constant_ids = call, True, set()
        ctx._result_layouts = [
            (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else None for x in output
        ]
        ctx.set_materialize_grads(False)  # A tangent of zeros would make an infinite slope NaN.
        if setup := call.formula._setup_context_fn:
            args, kwargs = call.arguments(leaves)
            setup(
                ctx=_FormulaContext(ctx, call.arguments(map(_is_differentiable, leaves))[0]),
                inputs=args,
                output=pytree.tree_unflatten(output, call.result_structure),
                **({"keyword_only_inputs": kwargs} if kwargs else {}),
            )
        ctx._varying = [
            i
            for i, x in enumerate(output)
            if _is_differentiable(x) and id(x) not in ctx._constant_ids
        ]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        given = _filled(ctx, torch.zeros) if ctx._wants_zeros else [None] * len(grads)
        for i in ctx._varying:
            given[i] = given[i] if grads[i] is None else grads[i]
        return None, *ctx._call.gradients(ctx, ctx.needs_input_grad[1:], given)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        call, results = ctx._call, _filled(ctx, torch.zeros)
        if ctx._varying:
            call.backward()  # This raises if there is no formula.
            try:
                results = _tangents(ctx, tangents, results)
            except RuntimeError as error:
                reason = "forward mode needs a backward formula that autograd can differentiate"
                raise _no_derivative(call.op, reason) from error
        return tuple(x if _is_differentiable(x) else None for x in results)


def _tangents(ctx: Any, tangents: Sequence[Any], zeros: list[Any]) -> list[Any]:
    """Returns `zeros`, with its tangent in the place of each result that varies."""

    def completed(varying: dict[int, Tensor]) -> list[Any]:
        return [varying.get(i, zero) for i, zero in enumerate(zeros)]

    def slope(varying: dict[int, Tensor]) -> Tensor:
        grads = ctx._call.gradients(ctx, [x is not None for x in tangents], completed(varying))
        total = torch.zeros(())
        for grad, tangent in zip(grads, tangents, strict=True):
            if grad is not None:
                if not (_follows(grad, varying.values()) or _is_zero(grad)):
                    raise RuntimeError("The formula detaches the gradient that it is given.")
                total = total + (grad.conj() * tangent).sum().real
        return total

    # Any point would do for a linear function. At this one, only a zero formula gives zeros.
    ramps = _filled(ctx, _ramp)
    return completed(torch.func.grad(slope)({i: ramps[i] for i in ctx._varying}))


class _NoTangent(torch.autograd.Function):
    """Raises if an argument of an op that writes or returns a view has a tangent."""

    generate_vmap_rule = True

    @staticmethod
    def forward(op: OpOverload, *leaves: Any) -> Tensor:
        return torch.zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.op = inputs[0]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise _no_derivative(ctx.op, "it writes to an argument or returns a view of one")
