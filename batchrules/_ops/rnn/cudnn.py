"""The `rnn_layer` ops on CUDA, where the examples share their weights: all steps in one call.

Torch's own layer, which calls cuDNN, runs the examples as one batch. It would sum their weight
gradients. So backward gives it the input side of the gates as its input, and the identity as
`w_ih`: the gradient of that input is then the deltas, from which each example's gradients follow.

That fails with a projection, and is too dear for a very wide layer, so those take each example's
weight gradients in plain ops.

csrc/ops/rnn/layer.h defines the ops, and csrc/kernels/rnn/kernel.h the reserve and the deltas. Only
plain ops need the whole reserve. For other layers, only `h before` is filled in.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from batchrules._build import loader  # noqa: F401 (defines the ops)
from batchrules._core import autograd, chains
from batchrules._core.autocast import without_autocast
from batchrules._core.python_kernels import PythonSlot
from batchrules._ops.rnn import reserve as reserves

_FEWEST_STEPS = 4  # plain ops take fewer launches for less
_MOST_GATES = 4096  # the identity has the square of this many elements
_FIRST_WEIGHT, _OPERANDS = 3, 8  # among the fields of _Layer


class _Layer(NamedTuple):
    """The arguments that both ops start with."""

    input: Tensor
    h0: Tensor
    c0: Tensor | None
    w_ih: Tensor
    w_hh: Tensor
    b_ih: Tensor | None
    b_hh: Tensor | None
    w_hr: Tensor | None
    cell: str
    reverse: bool

    def is_served(self) -> bool:
        if self.w_hh.dim() != 2:  # an ensemble
            return False
        x = self.input
        return x.is_floating_point() and x.numel() > 0 and x.shape[-3] >= _FEWEST_STEPS

    def has_deltas(self) -> bool:
        return self.w_hr is None and len(self.w_hh) <= _MOST_GATES

    def h_before_at(self) -> int:
        """Returns where `h before` starts in the reserve of a layer that has no projection."""
        gates, hidden = self.w_hh.shape
        return gates + hidden * (gates > hidden)

    def fold(self, sequence: Tensor) -> Tensor:
        """Folds (*examples, steps, batch, *) into (steps, all sequences, *), in running order."""
        folded = sequence.movedim(-3, 0).flatten(1, -2)
        return folded.flip(0) if self.reverse else folded

    def unfold(self, folded: Tensor) -> Tensor:
        folded = folded.flip(0) if self.reverse else folded
        return folded.unflatten(1, self.h0.shape[:-1]).movedim(0, -3)

    def states(self) -> list[Tensor]:
        """Returns the first states as torch's layer takes them: (1, all sequences, hidden)."""
        return [x.flatten(0, -2)[None].contiguous() for x in (self.h0, self.c0) if x is not None]

    def run(
        self, x: Tensor, states: list[Tensor], w_ih: Tensor, b_ih: Tensor | None
    ) -> Sequence[Tensor]:
        """Torch's layer, which returns the output and then the last states."""
        zeros = x.new_zeros(len(self.w_hh))
        matrices = [w for w in (w_ih, self.w_hh, self.w_hr) if w is not None]
        weights = *matrices, *(zeros if b is None else b for b in (b_ih, self.b_hh))
        # cuDNN warns unless they lie end to end in memory.
        pieces = torch.cat([w.flatten() for w in weights]).split([w.numel() for w in weights])
        flat = [piece.view_as(w) for piece, w in zip(pieces, weights, strict=True)]
        flat = flat[:2] + flat[-2:] + flat[2:-2]  # torch takes the projection last
        hx = states if self.cell == "lstm" else states[0]
        # The options say: biases, one layer, no dropout, one direction, steps first.
        options = True, 1, 0.0, x.requires_grad, False, False
        with chains.looped_example(on=False):  # or torch's layer would come back here
            return getattr(torch, self.cell)(x, hx, flat, *options)


def _forward(layer: _Layer) -> list[Tensor]:
    x, states, lead = layer.fold(layer.input), layer.states(), layer.h0.shape[:-1]
    output, _, *c = layer.run(x, states, layer.w_ih, layer.b_ih)
    last_c = c[0].view(*lead, -1) if c else layer.h0.new_empty(*lead, 0)
    h_before = torch.cat([states[0], output[:-1]])
    if layer.has_deltas():
        reserve = F.pad(layer.unfold(h_before), (layer.h_before_at(), 0))
    else:
        reserve = layer.unfold(_whole_reserve(layer, x, h_before, output))
    return [layer.unfold(output), last_c, reserve]


def _whole_reserve(layer: _Layer, x: Tensor, h_before: Tensor, output: Tensor) -> Tensor:
    if layer.cell not in ("lstm", "gru"):
        return torch.cat([output, h_before], -1)
    sides = F.linear(x, layer.w_ih, layer.b_ih), F.linear(h_before, layer.w_hh, layer.b_hh)
    if layer.cell == "gru":
        return reserves.of_gru(*sides, h_before)
    return reserves.of_lstm(torch.add(*sides), layer.states()[1], h_before, layer.w_hr is not None)


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    """A kernel runs below autograd. Leaving inference mode brings it back, for new tensors."""
    with torch.inference_mode(False), torch.enable_grad(), autograd.on_this_thread():
        yield


def _summed_backward(
    layer: _Layer, grad_output: Tensor | None, grad_c: Tensor | None, mask: list[bool]
) -> list[Tensor]:
    """Torch's own backward, for a call that wants no weight's gradient for each example."""
    with _recording():
        fresh = pytree.tree_map_only(Tensor, Tensor.clone, layer)
        operands = fresh[:_OPERANDS]
        wanted = [x for x, on in zip(operands, mask, strict=True) if on and x is not None]
        for operand in (fresh.input, *wanted):  # without the input, cuDNN would keep nothing
            operand.requires_grad_()
        output, _, *c = fresh.run(fresh.fold(fresh.input), fresh.states(), fresh.w_ih, fresh.b_ih)
        outputs = [output]
        grads = [torch.zeros_like(output) if grad_output is None else layer.fold(grad_output)]
        if c and grad_c is not None:
            outputs, grads = [*outputs, *c], [*grads, grad_c.reshape_as(c[0])]
        found = iter(torch.autograd.grad(outputs, wanted, grads) if wanted else ())
    unwanted = layer.input.new_empty
    return [
        next(found) if on and x is not None else unwanted(0)
        for x, on in zip(operands, mask, strict=True)
    ]


def _deltas(
    layer: _Layer, gates: Tensor, grad_output: Tensor, grad_c: Tensor | None
) -> list[Tensor]:
    """The gradients of the gates' input side, of h0, and of c0 if there is one."""
    with _recording():
        x, *states = (t.clone().requires_grad_() for t in (layer.fold(gates), *layer.states()))
        identity = torch.eye(len(layer.w_hh), dtype=x.dtype, device=x.device)
        output, _, *c = layer.run(x, states, identity, None)
        outputs, grads = [output], [layer.fold(grad_output)]
        if c and grad_c is not None:
            outputs, grads = [*outputs, *c], [*grads, grad_c.reshape_as(c[0])]
        deltas, *rest = torch.autograd.grad(outputs, [x, *states], grads)
    return [layer.unfold(deltas).contiguous(), *(t.reshape_as(layer.h0) for t in rest)]


def _backward(
    layer: _Layer,
    grad_output: Tensor | None,
    grad_c: Tensor | None,
    reserve: Tensor,
    split_dims: int,
    mask: list[bool],
) -> list[Tensor]:
    h_before, hidden = reserve[..., layer.h_before_at() :], layer.w_hh.shape[1]
    gates = F.linear(layer.input, layer.w_ih, layer.b_ih)
    grad_output = torch.zeros_like(h_before) if grad_output is None else grad_output
    deltas, *grad_states = _deltas(layer, gates, grad_output, grad_c)
    input_side = hidden_side = deltas
    if layer.cell == "gru":  # r scales the hidden side of n
        bias = None if layer.b_hh is None else layer.b_hh[:hidden]
        r = (gates[..., :hidden] + F.linear(h_before, layer.w_hh[:hidden], bias)).sigmoid()
        hidden_side = torch.cat([deltas[..., :-hidden], deltas[..., -hidden:] * r], -1)
        deltas = torch.cat([input_side, hidden_side], -1)

    def rows(x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:split_dims], math.prod(x.shape[split_dims:-1]), x.shape[-1])

    formulas = (
        lambda: input_side @ layer.w_ih,
        lambda: grad_states[0],
        lambda: grad_states[1],
        lambda: rows(input_side).mT @ rows(layer.input),
        lambda: rows(hidden_side).mT @ rows(h_before),
        lambda: rows(input_side).sum(-2),
        lambda: rows(hidden_side).sum(-2),
        None,
    )
    grads = [
        formula() if formula and wanted and operand is not None else deltas.new_empty(0)
        for formula, wanted, operand in zip(formulas, mask, layer, strict=False)
    ]
    return [*grads, deltas]


def _kernel(op: OpOverload, *args: Any) -> Any:
    count = len(_Layer._fields)
    if any(isinstance(x, Tensor) and x.device != args[0].device for x in args):
        return NotImplemented  # the op's own kernel has the error
    # The meta kernel checks the arguments.
    shapes = op(*pytree.tree_map_only(Tensor, lambda x: x.to("meta"), args))
    given, is_backward = _Layer(*args[:count]), len(args) > count
    is_summed = len(shapes) == _OPERANDS and not (args[-2] and any(args[-1][_FIRST_WEIGHT:]))
    if not given.is_served() or (is_backward and not is_summed and not given.has_deltas()):
        return NotImplemented
    dtype = args[0].dtype
    wide = torch.promote_types(dtype, torch.float32)
    args = pytree.tree_map_only(Tensor, lambda x: x.detach().to(wide), args)
    layer, rest = _Layer(*args[:count]), args[count:]
    with without_autocast():
        if is_summed:
            results = _summed_backward(layer, rest[0], rest[1], rest[-1])
        else:
            results = _backward(layer, *rest) if is_backward else _forward(layer)
    narrowed = [x.to(dtype).contiguous() for x in results[:_OPERANDS]]  # the deltas stay wide
    return (*narrowed, *results[_OPERANDS:])[: len(shapes)]


def register(key: str) -> list[PythonSlot]:
    """Use this route for a dispatch key, for as long as the returned slots live."""
    ops = (
        torch.ops.batchrules.rnn_layer.default,
        torch.ops.batchrules.rnn_layer_backward.default,
        torch.ops._batchrules.rnn_layer_backward_with_deltas.default,
    )
    slots = [PythonSlot(op, key, functools.partial(_kernel, op), __name__) for op in ops]
    for slot in slots:
        slot.install()
    return slots


_slots = register("CUDA")
