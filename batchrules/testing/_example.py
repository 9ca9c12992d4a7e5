"""Turns one call of a function into several that differ: the rows of a batch."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_unflatten

from batchrules._core import autograd

ROWS = 3
Rows = list[Tensor]  # the ROWS values of one argument


def is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def noise(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(like.shape, dtype=like.dtype, generator=generator).to(like.device)


class Example:
    """`fn(*args)` as a pure function of its dense tensors, with ROWS values for each of them.

    The first row is the call as given. Making one runs `fn`, and raises if `fn` does.
    """

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._fn = fn
        leaves, self._spec = tree_flatten_with_path(args)
        self._leaves = [leaf for _, leaf in leaves]
        self._slots = [i for i, leaf in enumerate(self._leaves) if _is_dense(leaf)]
        self.names = [f"args{keystr(leaves[i][0])}" for i in self._slots]
        given = [self._leaves[i].detach().contiguous().clone() for i in self._slots]

        copies = [tensor.clone() for tensor in given]
        with _InPlaceSpy() as spy:
            self.results = self._run(copies)
        self.writes_own_tensor = not {id(x) for x in spy.written} <= {id(x) for x in copies}
        # Batch norm writes to its statistics without counting a version.
        self.mutated = [
            i
            for i, copy in enumerate(copies)
            if autograd.version(copy) or not _same(copy, given[i])
        ]
        self.rows = self._vary(given)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        """Returns the tensors that `fn` returns, and then the arguments that it writes to."""
        own = [t.clone() if i in self.mutated else t for i, t in enumerate(tensors)]
        return self._run(own) + [own[i] for i in self.mutated]

    @functools.cached_property
    def is_random(self) -> bool:
        """Whether `fn` calls a random op. It may restore the generator, as OpInfo's entries do."""
        with _RandomSpy() as spy:
            self(*(rows[0] for rows in self.rows))
        return spy.seen

    def _run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        leaves = list(self._leaves)
        for slot, tensor in zip(self._slots, tensors, strict=True):
            leaves[slot] = tensor
        result = self._fn(*tree_unflatten(leaves, self._spec))
        return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]

    def _vary(self, given: list[Tensor]) -> list[Rows]:
        """Finds, for each tensor, the largest variation that `fn` accepts."""
        generator = torch.Generator().manual_seed(0)
        # A negative integer may be padding, and another integer tensor may hold the lengths that
        # keep a kernel from reading it. So where there is padding, leave other integers unchanged.
        padded = [not is_continuous(t) and bool(_negative(t).any()) for t in given]
        options = [
            []
            if any(padded) and not (pads or is_continuous(t) or t.dtype == torch.bool)
            else [rows for rows in _variations(t, generator) if not all(_same(t, r) for r in rows)]
            for t, pads in zip(given, padded, strict=True)
        ]
        chosen = [[tensor] * ROWS for tensor in given]
        largest = [each[0] if each else same for each, same in zip(options, chosen, strict=True)]
        if self._accepts(largest):
            return largest
        for i, each in enumerate(options):
            trials = ([*chosen[:i], rows, *chosen[i + 1 :]] for rows in each)
            chosen = next(filter(self._accepts, trials), chosen)
        return chosen

    def _accepts(self, rows: list[Rows]) -> bool:
        """Whether `fn` runs on the new rows, and keeps its shapes and its finite results."""
        for row in range(1, ROWS):
            try:
                results = self._run([each[row].clone() for each in rows])
            except Exception:
                return False
            if [t.shape for t in results] != [t.shape for t in self.results]:
                return False
            if not all(map(_finite, results)) and all(map(_finite, self.results)):
                return False
        return True


class _InPlaceSpy(TorchFunctionMode):
    """Collects the tensors on which a function's own Python calls an in-place op."""

    def __init__(self) -> None:
        super().__init__()
        self.written: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            self.written.append(tree_leaves((args, kwargs))[0])
        return func(*args, **(kwargs or {}))


class _RandomSpy(TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= torch.Tag.nondeterministic_seeded in func.tags
        return func(*args, **(kwargs or {}))


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (a.equal(b) or bool(((a == b) | (a.isnan() & b.isnan())).all()))


def _finite(tensor: Tensor) -> bool:
    return not _is_dense(tensor) or bool(tensor.isfinite().all())


def _negative(tensor: Tensor) -> Tensor:
    return tensor.long() < 0


def _variations(tensor: Tensor, generator: torch.Generator) -> Iterator[Rows]:
    """Yields ways to make rows of a tensor, largest change first. Integers stay in their range."""

    def rows(make: Callable[[int], Tensor]) -> Rows:
        return [tensor, *(make(row).to(tensor.dtype) for row in range(1, ROWS))]

    def shrunk(shape: tuple[int, ...]) -> Tensor:
        return tensor * (1 - torch.rand(shape, generator=generator) / 2).to(tensor.device)

    def rolled(by: int) -> Tensor:
        dims = list(range(tensor.dim()))
        return tensor.roll([by] * len(dims), dims) if dims else tensor

    def rolled_around_padding(by: int) -> Tensor:
        labels = ~_negative(tensor)
        return tensor.masked_scatter(labels, tensor[labels].roll(by))

    def lowered(row: int) -> Tensor:
        """Offsets stay sorted and keep both their ends."""
        keep = _negative(tensor) | ((tensor == tensor.max()) & (tensor > tensor.min()))
        return tensor.where(keep, tensor * (ROWS - row) // ROWS)

    if tensor.numel() == 0:
        return
    if is_continuous(tensor):
        if tensor.is_floating_point() and tensor.equal(tensor.sign()):  # labels, or a mask
            yield rows(rolled)
        yield rows(lambda _: shrunk(tensor.shape))
        yield rows(lambda _: shrunk(()))  # keeps symmetry, order and definiteness
        yield rows(lambda _: tensor + noise(tensor, generator).abs() / 4)  # for zeros
    elif tensor.dtype == torch.bool:
        yield rows(rolled)
        yield rows(lambda row: tensor ^ bool(row % 2))
    else:
        yield rows(rolled_around_padding if _negative(tensor).any() else rolled)
        yield rows(lowered)
