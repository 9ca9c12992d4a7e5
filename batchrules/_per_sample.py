"""Per-sample gradients in bounded memory: `per_sample_grad` and `clipped_grad`."""

import contextlib
import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.eager_transforms import _vjp_with_argnums
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from batchrules._clipping import clip_and_sum, norm_dtype

Randomness = Literal["error", "different", "same"]


class ClippedGrad(NamedTuple):
    """What `clipped_grad` returns."""

    grads: Any  # the sum of the clipped gradients, shaped like params
    norms: Tensor  # (examples,), before clipping; inf or NaN for an example that was left out
    losses: Tensor  # (examples,)


def per_sample_grad(
    loss_fn: Callable[..., Tensor],
    chunk_size: int | None = None,
    *,
    randomness: Randomness = "error",
    progress: bool = False,
) -> Callable[..., Any]:
    """Make a function of `(params, *batch)` that returns each example's gradient.

    The result is that of `vmap(grad(loss_fn), in_dims=(None, 0, ...))`, but autograd records no
    graph for it, which saves time and memory.

    Args:
        loss_fn: Takes `(params, *example)` and returns a scalar. `params` is a tensor or a pytree
            of tensors, and so is each part of the batch, with the examples in dim 0.
        chunk_size: How many examples to run at once; all of them by default.
        randomness: As for `vmap`. "same" holds across chunks.
        progress: Show a progress bar on stderr.
    """
    chunks = _Chunks("per_sample_grad", loss_fn, chunk_size, randomness, progress)

    def gradients(params: Any, *batch: Any) -> Any:
        size = chunks.count_examples(params, batch)
        leaves, structure = pytree.tree_flatten(params)
        stacked = [] if size else [leaf.new_zeros(0, *leaf.shape) for leaf in leaves]

        def store(start: int, grads: list[Tensor], losses: Tensor) -> None:
            if len(losses) == size:
                stacked.extend(grads)
                return
            if start == 0:
                stacked.extend(grad.new_empty(size, *grad.shape[1:]) for grad in grads)
            for whole, grad in zip(stacked, grads, strict=True):
                whole[start : start + len(grad)] = grad

        chunks.run(params, batch, size, store)
        return pytree.tree_unflatten(stacked, structure)

    return gradients


def clipped_grad(
    loss_fn: Callable[..., Tensor],
    max_norm: float,
    chunk_size: int | None = None,
    *,
    randomness: Randomness = "error",
    progress: bool = False,
) -> Callable[..., ClippedGrad]:
    """Make a function of `(params, *batch)` that returns `(grads, norms, losses)`.

    `grads` is the sum of the examples' gradients, each first scaled down to an L2 norm of at most
    `max_norm` over all of `params`; `math.inf` clips nothing. A gradient that is not finite adds
    nothing, and its entry in `norms` is inf or NaN. An empty batch gives zeros. Only one chunk of
    gradients is in memory at a time.

    The other arguments are those of `per_sample_grad`.
    """
    chunks = _Chunks("clipped_grad", loss_fn, chunk_size, randomness, progress)
    if isinstance(max_norm, bool) or not isinstance(max_norm, numbers.Real):
        raise TypeError(f"clipped_grad: max_norm must be a number, but is {_describe(max_norm)}.")
    if not max_norm > 0:
        raise ValueError(f"clipped_grad: max_norm must be positive, but is {max_norm}.")

    def clipped(params: Any, *batch: Any) -> ClippedGrad:
        size = chunks.count_examples(params, batch)
        leaves, structure = pytree.tree_flatten(params)
        if size == 0:
            empty = leaves[0].new_zeros(0, dtype=norm_dtype(leaves))
            return ClippedGrad(pytree.tree_map(torch.zeros_like, params), empty, empty.clone())
        totals: list[Tensor] = []
        all_norms, all_losses = [], []

        def add(start: int, grads: list[Tensor], losses: Tensor) -> None:
            sums, norms = clip_and_sum(grads, float(max_norm), may_branch=not _outer_transforms())
            if start == 0:
                totals.extend(sums)
            else:
                for total, part in zip(totals, sums, strict=True):
                    total += part
            all_norms.append(norms)
            all_losses.append(losses)

        chunks.run(params, batch, size, add)
        grads = [_laid_out_as(leaf, total) for leaf, total in zip(leaves, totals, strict=True)]
        return ClippedGrad(
            pytree.tree_unflatten(grads, structure), torch.cat(all_norms), torch.cat(all_losses)
        )

    return clipped


@dataclass(frozen=True)
class _Chunks:
    """What the two functions share: their checks, and the walk over a batch."""

    name: str
    loss_fn: Callable[..., Tensor]
    chunk_size: int | None
    randomness: Randomness
    progress: bool

    def __post_init__(self) -> None:
        name, size = self.name, self.chunk_size
        if not callable(self.loss_fn):
            raise TypeError(f"{name}: loss_fn must be callable, but is {_describe(self.loss_fn)}.")
        if isinstance(size, bool) or not isinstance(size, numbers.Integral | None):
            raise TypeError(f"{name}: chunk_size must be an int or None, but is {size!r}.")
        if size is not None and size < 1:
            raise ValueError(f"{name}: chunk_size must be at least 1, but is {size}.")
        if self.randomness not in get_args(Randomness):
            raise ValueError(
                f"{name}: randomness must be one of {get_args(Randomness)}, "
                f"but is {self.randomness!r}."
            )

    def count_examples(self, params: Any, batch: tuple[Any, ...]) -> int:
        """Check the arguments of a call, and return the size of its batch."""
        weights = _named_leaves("params", params)
        for name, leaf in weights:
            if not (isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())):
                raise TypeError(
                    f"{self.name}: {name} is {_describe(leaf)}, but params may hold only floating-"
                    "point or complex tensors, as dict(model.named_parameters()) does."
                )
        if not any(leaf.numel() for _, leaf in weights):
            raise ValueError(f"{self.name}: params is empty, so there is nothing to differentiate.")
        parts = _named_leaves("batch", batch)
        if not parts:
            raise TypeError(f"{self.name}: no batch was given. Call it as f(params, *batch).")
        first_name, first = parts[0]
        for name, leaf in parts:
            if not isinstance(leaf, Tensor) or leaf.dim() == 0:
                raise TypeError(
                    f"{self.name}: {name} is {_describe(leaf)}, but must be a tensor with the "
                    "examples in dim 0. Let loss_fn close over what the examples share."
                )
            if len(leaf) != len(first):
                raise ValueError(
                    f"{self.name}: {name} has {len(leaf)} examples in dim 0, "
                    f"but {first_name} has {len(first)}."
                )
        return len(first)

    def run(
        self,
        params: Any,
        batch: tuple[Any, ...],
        size: int,
        consume: Callable[[int, list[Tensor], Tensor], None],
    ) -> None:
        """Call `consume(start, grads, losses)` on each chunk, and free it before the next."""
        step = int(self.chunk_size or max(size, 1))
        # An enclosing grad or jvp would take a result with no graph for a constant.
        differentiated = {_functorch.TransformType.Grad, _functorch.TransformType.Jvp}
        record = not differentiated.isdisjoint(_outer_transforms())
        with (
            contextlib.nullcontext() if record else torch.no_grad(),
            _progress_bar(size, self.progress) as advance,
        ):
            for start in range(0, size, step):
                stop = min(start + step, size)
                replay = self.randomness == "same" and stop < size
                with _rewinding_rng((params, batch)) if replay else contextlib.nullcontext():
                    consume(start, *self._gradients(params, batch, start, stop))
                advance(stop - start)

    def _gradients(
        self, params: Any, batch: tuple[Any, ...], start: int, stop: int
    ) -> tuple[list[Tensor], Tensor]:
        def one(*example: Any) -> tuple[list[Tensor], Tensor]:
            # grad always records a graph of its backward pass, and vjp takes no argnums.
            loss, pullback, *_ = _vjp_with_argnums(self._loss, params, *example, argnums=0)
            grads = pullback(torch.ones_like(loss), retain_graph=torch.is_grad_enabled())
            return pytree.tree_leaves(grads), loss

        chunk = pytree.tree_map(lambda leaf: leaf[start:stop], batch)
        try:
            return torch.vmap(one, randomness=self.randomness)(*chunk)
        except Exception as error:
            if start:
                error.add_note(f"{self.name}: example 0 of this chunk is {start} of the batch.")
            raise

    def _loss(self, params: Any, *example: Any) -> Tensor:
        loss = self.loss_fn(params, *example)
        if not (isinstance(loss, Tensor) and loss.dim() == 0 and loss.is_floating_point()):
            raise ValueError(
                f"{self.name}: loss_fn must return one example's loss as a 0-d floating-point "
                f"tensor, but its result is {_describe(loss)}."
            )
        return loss


def _outer_transforms() -> list[Any]:
    keys = [interpreter.key() for interpreter in _functorch.get_interpreter_stack() or ()]
    return [*keys, _functorch.TransformType.Jvp] if forward_ad._current_level >= 0 else keys


def _laid_out_as(param: Tensor, grad: Tensor) -> Tensor:
    """With the dtype and strides of `param`, which fused optimizers take for granted."""
    if grad.dtype == param.dtype and grad.stride() == param.stride():
        return grad
    strides = torch.empty_like(param, device="meta").stride()
    return grad.new_empty_strided(param.shape, strides, dtype=param.dtype).copy_(grad)


@contextlib.contextmanager
def _rewinding_rng(tensors: Any) -> Iterator[None]:
    """Undoes a block's draws from the default generators of the CPU and the tensors' devices."""
    devices = {tensor.device for tensor in pytree.tree_leaves(tensors)}
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices:
            if device.type not in ("cpu", "meta"):
                module = torch.get_device_module(device)
                stack.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield


@contextlib.contextmanager
def _progress_bar(total: int, show: bool) -> Iterator[Callable[[int], object]]:
    if not show:
        yield lambda count: None
        return
    from tqdm.auto import tqdm  # slow to import

    with tqdm(total=total, unit="example") as bar:
        yield bar.update


def _named_leaves(name: str, tree: Any) -> list[tuple[str, Any]]:
    return [(name + pytree.keystr(path), leaf) for path, leaf in pytree.tree_leaves_with_path(tree)]


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"of type {type(value).__name__}"
