"""One draw: a call, its tensors and a composition of transforms, judged against a loop of stock."""

import contextlib
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from differential import calls, tensors
from differential.compositions import DERIVATIVES, Derivative, Layer, Way, compose, example
from torch import Tensor

from batchrules._core import registry, watch
from batchrules._core.plumbing import Taken
from batchrules.testing import _layouts, _views
from batchrules.testing._compare import difference, replaces_derivative
from batchrules.testing._example import Example, is_continuous
from batchrules.testing._layouts import Level
from batchrules.testing._outcomes import Result

REFUSED_BY_DESIGN = re.compile(r"randomness|random operation|examples disagree")
IN_PLACE = re.compile(r"in.?place|out-of-place", re.IGNORECASE)
# The batch goes among their channels or points, as on stock. A copy would undo the gain.
INTERLEAVES = re.compile(r"conv(_transpose)?\dd|batch_norm|group_norm|instance_norm|grid_sample")
STEPS = (1e-4, 3e-5)


@dataclass
class Draw:
    call: calls.Call
    example: Example
    layers: list[Layer]
    tensors: list[Tensor]
    notes: list[str]
    expected: Sequence[Tensor] | None = None  # None if stock lacks the derivative
    views: _views.Merges = field(default_factory=set)

    @property
    def derivatives(self) -> list[Derivative]:
        return [layer for layer in self.layers if isinstance(layer, Derivative)]

    @property
    def levels(self) -> list[Level]:
        return [layer for layer in self.layers if isinstance(layer, Level)]

    @property
    def beyond_gradient(self) -> bool:
        return len(self.derivatives) > 1 or any(each.is_forward for each in self.derivatives)

    def __str__(self) -> str:
        words = [
            f"vmap[{x.size}, in_dims={x.in_dims}]" if isinstance(x, Level) else str(x)
            for x in self.layers
        ]
        return "; ".join([f"{' of '.join(words)} of {self.call}", *self.notes])

    def run(self, way: Way, step: float = 0.0) -> Sequence[Tensor]:
        return compose(self.example, self.layers, way, step)(*self.tensors)

    def judge(self) -> Result:
        """The rules must be on."""
        before = [x.clone() for x in self.tensors]
        try:
            actual = self.run("transforms")
        except Exception as error:
            message = f"{type(error).__name__}: {error}".partition("\n")[0]
            writes = (self.example.calls_in_place or self.example.mutated) and IN_PLACE.search(
                message
            )
            if self.expected is None or writes or REFUSED_BY_DESIGN.search(message):
                return Result("n/a")
            return Result("error", message)
        if difference(self.tensors, before):
            return Result("wrong", "it wrote to an argument that the loop leaves alone")
        if detail := self._difference(actual):
            return Result("wrong", detail)
        if lost := self._lost_views(actual):
            return Result("wrong", _views.describe(lost))
        return Result("ok")

    def _difference(self, actual: Sequence[Tensor]) -> str:
        detail = self._compare(actual, self.expected) if self.expected else ""
        if detail and self._loop_is_unreliable(actual):
            return ""
        if not self.beyond_gradient or (self.expected and not detail):
            return detail
        # Stock's derivative may be at fault.
        with registry.disabled():
            estimate = self._by_differences()
        if estimate and [x.shape for x in estimate] == [x.shape for x in actual]:
            return difference(actual, estimate, 1e-3).replace("the loop", "finite differences")
        ops: list[str] = []
        with contextlib.suppress(Exception), watch.ops(ops.append):
            ours = self.run("loops")
            if replaces_derivative(ops, ~Taken(0)):
                return self._compare(actual, ours).replace("the loop", "the loop of our formula")
        return detail

    def _loop_is_unreliable(self, actual: Sequence[Tensor]) -> bool:
        """Whether stock's kernel misreads a strided tensor, or rounding decides the result."""

        def loop(change: Callable[[Tensor], Tensor]) -> Sequence[Tensor]:
            changed = lambda *xs: self.example(*map(change, xs))
            return compose(changed, self.layers, "loops")(*self.tensors)

        def nudged(x: Tensor) -> Tensor:
            return x * (1 + 3 * torch.finfo(x.dtype).eps) if is_continuous(x) else x

        with registry.disabled(), contextlib.suppress(Exception):
            packed = loop(Tensor.contiguous)
            return not self._compare(actual, packed) or bool(self._compare(loop(nudged), packed))
        return False

    def _compare(self, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> str:
        actual, expected = ([_as_real(x) for x in each] for each in (actual, expected))
        if self.derivatives and [x.shape for x in actual] == [x.shape for x in expected]:
            # Whether 0 * inf spoils a derivative depends on which zeros torch happens to skip.
            pairs = zip(actual, expected, strict=True)
            actual = [x.where(y.isfinite(), y.to(x.dtype)) for x, y in pairs]
        precision = max(
            (torch.finfo(x.dtype).eps for x in (*self.tensors, *expected) if is_continuous(x)),
            default=0,
        )
        return difference(actual, expected, min(precision**0.5 * 4 ** len(self.derivatives), 0.1))

    def _by_differences(self) -> Sequence[Tensor] | None:
        """None unless they agree for two steps, and stock's plain gradient agrees with them."""
        if any(is_continuous(x) and x.dtype.to_real() != torch.float64 for x in self.tensors):
            return None
        if not all(x.isfinite().all() for x in self.tensors):  # stock's gradient may even crash
            return None
        with contextlib.suppress(Exception):
            wrt = tuple(sorted({i for each in self.derivatives for i in each.wrt}))
            layers = [Derivative("grad", wrt, False), *self.levels]
            exact, slope = (
                compose(self.example, layers, way, STEPS[1], depth=1)(*self.tensors)
                for way in ("loops", "differences")
            )
            if difference(exact, slope, 1e-5):
                return None
            rough, fine = (self.run("differences", step) for step in STEPS)
            if all(x.isfinite().all() for x in fine) and not difference(rough, fine, 1e-4):
                return fine
        return None

    def _lost_views(self, actual: Sequence[Tensor]) -> _views.Merges:
        """Where the batch is not one plain block of examples, only those that stock allows."""
        depth = len(self.levels)
        lost = self.views - _views.merges(actual, depth) if self.views else set()
        is_unusual = self.notes or any(any(x.in_dims) for x in self.levels)
        if lost and (is_unusual or INTERLEAVES.search(self.call.name)):
            with registry.disabled():
                try:
                    return lost & _views.merges(self.run("transforms"), depth)
                except Exception:
                    return set()
        return lost


def _as_real(x: Tensor) -> Tensor:
    """A complex number with one infinite part is close to no other."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def draw(name: str, seed: int) -> Draw | None:
    """None if stock cannot run it even in a loop. The rules must be off."""
    rng = random.Random(f"{name} {seed}")
    try:
        call = calls.draw_call(name, rng)
        torch.manual_seed(seed)
        one = Example(lambda args, kwargs: call.op(*args, **kwargs), (call.args, call.kwargs))
    except Exception:
        return None
    if not one.rows or not (one.results or one.mutated):
        return None
    layers = _layers(one, rng)
    drawn = Draw(call, one, layers, *_tensors(one, layers, rng))
    try:
        drawn.expected = drawn.run("loops")
    except Exception:
        return drawn if drawn.beyond_gradient else None
    levels = drawn.levels
    if levels and layers[: len(levels)] == levels and len(drawn.derivatives) < 2:
        first = drawn.tensors
        for level in levels:
            first = example(first, level, 0)
        inner = layers[len(levels) :]
        if all(layer.kind in ("grad", "jvp") for layer in inner):
            drawn.views = _views.merges(compose(one, inner, "loops")(*first))
    return drawn


def _layers(one: Example, rng: random.Random) -> list[Layer]:
    """Up to two vmaps and two derivatives, in any order."""
    count = len(one.rows)
    continuous = [i for i in range(count) if is_continuous(one.rows[i][0])]
    smooth = continuous and any(map(is_continuous, one.results))
    # With 8 bits of precision, rounding decides a second derivative.
    most = 1 if any(rows[0].dtype == torch.bfloat16 for rows in one.rows) else 2
    is_real = not any(x.is_complex() for x in (*one.results, *(rows[0] for rows in one.rows)))
    kinds = rng.choices(
        DERIVATIVES if is_real else ("grad", "jvp"),
        k=min(rng.choice([0, 0, 1, 1, 1, 2, 2]), most) if smooth else 0,
    )
    kinds += ["vmap"] * rng.choice([0, 1, 1, 1, 2] if kinds else [1, 1, 2])
    rng.shuffle(kinds)
    if kinds[0] == "grad" and len(kinds) > 1 and rng.random() < 0.5:
        kinds[0] = "backward"

    def some(among: Sequence[int]) -> list[int]:
        return sorted(rng.sample(among, rng.choice([len(among), rng.randint(1, len(among))])))

    layers: list[Layer] = []
    ranks = [rows[0].dim() for rows in one.rows]
    for kind in reversed(kinds):
        if kind != "vmap":
            layers.insert(0, Derivative(kind, tuple(some(continuous)), rng.random() < 0.5))
            continue
        in_dims: list[int | None] = [None] * count
        at_front = rng.random() < 0.5
        for i in sorted({*some(range(count)), *one.mutated}):
            in_dims[i] = 0 if at_front else rng.randint(0, ranks[i])
            ranks[i] += 1
        layers.insert(0, Level(rng.choice([1, 2, 2, 3, 3]), tuple(in_dims)))
    return layers


def _tensors(
    one: Example, layers: list[Layer], rng: random.Random
) -> tuple[list[Tensor], list[str]]:
    levels = tuple(layer for layer in layers if isinstance(layer, Level))
    special, strided = rng.random() < 0.3, rng.random() < 0.6
    # At NaN or inf, a second derivative is whatever the order of a formula's terms makes it.
    is_second_order = len(layers) - len(levels) > 1
    batches, notes = [], []
    for i, rows in enumerate(one.rows):
        if special and rows[0].is_floating_point() and rows[0].numel() and rng.random() < 0.7:
            rows, row = list(rows), rng.randrange(2)
            rows[row], value = tensors.with_special_value(rows[row], rng, finite=is_second_order)
            notes.append(f"tensor {i} has {value}")
        batch = _layouts.argument(rows, i, levels)
        if strided and rng.random() < 0.7:
            dims = list(range(batch.dim()))
            batch_dims = [dims.pop(x.in_dims[i]) for x in levels if x.in_dims[i] is not None]
            batch, kind = tensors.laid_out(batch, batch_dims, rng)
            notes.append(f"tensor {i} is {kind}, with strides {batch.stride()}")
        batches.append(batch)
    return batches, notes


def describe(key: tuple[str, int]) -> str:
    with registry.disabled():
        return str(draw(*key))


def choose(seeds: Sequence[int], name: str = "") -> list[tuple[str, int]]:
    """An op for each seed, unless one is named. Three in four are among those that we override."""
    if name and name not in calls.names():
        raise ValueError(f"BATCHRULES_DRAWS: {name!r} is in neither OpInfo nor more_ops.py")
    pools = [calls.overridden()] * 3 + [calls.names()]
    return [(name or random.Random(seed).choice(pools[seed % 4]), seed) for seed in seeds]


def check(keys: Sequence[tuple[str, int]]) -> list[tuple[Result, str]]:
    """For each op and seed, the worse result of the two routes, and what was drawn."""
    with registry.disabled():
        drawn = [draw(*key) for key in keys]
    results = [each.judge() if each else Result("n/a") for each in drawn]
    with registry.at_any_size():
        results = [
            each.judge() if each and result.outcome == "ok" else result
            for each, result in zip(drawn, results, strict=True)
        ]
    return [(result, str(each)) for result, each in zip(results, drawn, strict=True)]
