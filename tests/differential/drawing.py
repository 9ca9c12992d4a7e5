"""Makes the draw of each op and seed. This module imports OpInfo, so it runs in the worker."""

import random
from collections.abc import Sequence

import torch
from differential import calls, tensors, verdicts
from differential.compositions import DERIVATIVES, Derivative, Layer, compose, example
from differential.draws import Draw
from torch import Tensor

from batchrules._core import registry
from batchrules.testing import _layouts, _views
from batchrules.testing._example import Example, is_continuous
from batchrules.testing._layouts import Level
from batchrules.testing._outcomes import Result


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
    drawn = Draw(name, str(call), call.options, one, layers, *_tensors(one, layers, rng))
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
    """For each op and seed, the result and what was drawn."""
    with registry.disabled():
        drawn = [draw(*key) for key in keys]
    return [(verdicts.judge(each), str(each)) for each in drawn]
