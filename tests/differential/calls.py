"""Draws one call of an op: a sample, its dtypes, and a spelling of its arguments."""

import contextlib
import functools
import inspect
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch
from differential.more_ops import MORE_OPS
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import batchrules
from batchrules._core.versions import is_nondeterministic
from batchrules.testing import _conditions
from batchrules.testing._compare import difference

ENTRIES = {
    entry.full_name: entry
    for entry in op_db
    # These return memory that nothing has written, or address the memory of the whole batch.
    if not (is_nondeterministic(entry) or entry.name.startswith(("resize_", "as_strided")))
}
DTYPES = {
    torch.float64: 12,
    torch.float32: 3,
    torch.complex128: 2,
    torch.bfloat16: 1,
    torch.int64: 1,
    torch.uint8: 0.5,
    torch.bool: 0.5,
}
MAX_SAMPLES, MAX_ELEMENTS = 150, 3000


def names() -> list[str]:
    return sorted([*ENTRIES, *MORE_OPS])


def overridden() -> list[str]:
    """The names that an op with a rule of ours begins with, as `take` or `max_pool2d`."""
    rules = [rule for rule in batchrules.rules() if rule.family not in ("empty_batch", "autocast")]
    ours = {rule.op.partition("::")[2].partition(".")[0].strip("_") + "_" for rule in rules}

    def is_ours(entry: Any) -> bool:
        short = entry.name.removeprefix("nn.functional.").replace(".", "_").strip("_")
        short = {"conv": "convolution", "inte": "upsample"}.get(short[:4], short)
        return any(op.removeprefix("native_").startswith(short + "_") for op in ours)

    return sorted([*(name for name, entry in ENTRIES.items() if is_ours(entry)), *MORE_OPS])


@dataclass(frozen=True)
class Sample:
    name: str
    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: frozenset[str] = frozenset()  # as the sample spelt them

    def results(self) -> list[Tensor]:
        args, kwargs = tree_map_only(Tensor, torch.clone, (self.args, self.kwargs))
        return [x for x in tree_leaves(self.op(*args, **kwargs)) if isinstance(x, Tensor)]

    def __str__(self) -> str:
        def show(x: Any) -> Any:
            return f"{str(x.dtype)[6:]}{list(x.shape)}" if isinstance(x, Tensor) else x

        args, kwargs = tree_map(show, (self.args, self.kwargs))
        words = [*map(str, args), *(f"{name}={value}" for name, value in kwargs.items())]
        return f"{self.name}({', '.join(words)})"


def draw_call(name: str, rng: random.Random) -> Sample:
    """Raises if torch refuses the sample, or there is none. The rules must be off."""
    entry = ENTRIES.get(name)
    dtypes = [
        x for x in DTYPES if (entry.supports_dtype(x, "cpu") if entry else x.is_floating_point)
    ]
    (dtype,) = rng.choices(dtypes, [DTYPES[x] for x in dtypes])
    calls = _samples(name, dtype)
    call = max(rng.choices(calls, k=2), key=lambda call: min(_size(call), 8))  # few tiny ones
    call = replace(call, options=_conditions.of_options(call.args, call.kwargs))
    if entry and rng.random() < 0.5:
        call = _variant(call, entry, rng)
    results = call.results()
    for respell in rng.sample(SPELLINGS, rng.randrange(4)):
        with contextlib.suppress(Exception):
            other = respell(call, rng)
            if not difference(other.results(), results):
                call = other
    for change in (_other_dtype, _zero_factor):
        if rng.random() < 0.25:
            with contextlib.suppress(Exception):
                other = _change_one(call, rng, change)
                other.results()
                call = other
    return call


@functools.cache
def _samples(name: str, dtype: torch.dtype) -> list[Sample]:
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(0)
    if name in MORE_OPS:
        op, samples = MORE_OPS[name]
        make = lambda *shape: torch.randn(shape).to(dtype)
        return [Sample(name, op, args, {}) for args in samples(make)]
    samples = ENTRIES[name].sample_inputs("cpu", dtype, set_seed=False)
    calls = (Sample(name, ENTRIES[name].op, (x.input, *x.args), x.kwargs) for x in samples)
    return [x for x in itertools.islice(calls, MAX_SAMPLES) if _size(x) <= MAX_ELEMENTS]


def _size(call: Sample) -> int:
    return sum(x.numel() for x in tree_leaves((call.args, call.kwargs)) if isinstance(x, Tensor))


def _variant(call: Sample, entry: Any, rng: random.Random) -> Sample:
    """A method, an operator, an alias or the in-place form, if it does the same."""
    variants = {
        "as a method": entry.method_variant,
        "as an operator": entry.operator_variant,
        "in place": entry.inplace_variant,
        **{f"as {alias.name}": alias.op for alias in entry.aliases},
        **{f"as {alias.name}_": alias.inplace_variant for alias in entry.aliases},
    }
    with contextlib.suppress(Exception):
        how, op = rng.choice([(how, op) for how, op in variants.items() if op])
        other = replace(call, name=f"{call.name} {how} ", op=op)
        # An in-place op that resizes its argument has no meaning for a batch.
        resizes = op is not entry.op and other.results()[0].shape != call.args[0].shape
        if not (resizes and how.endswith(("_", "place"))):
            return other
    return call


def _signatures(op: Callable[..., Any]) -> list[list[str]]:
    """The names of the positional arguments of each overload."""
    if inspect.isfunction(op):
        return [list(inspect.signature(op).parameters)]
    packet = getattr(torch.ops.aten, op.__name__)
    schemas = (getattr(packet, overload)._schema for overload in packet.overloads())
    names = ([x.name for x in schema.arguments if not x.kwarg_only] for schema in schemas)
    return [["input" if name == "self" else name for name in each] for each in names]


def _named(call: Sample, rng: random.Random) -> list[str]:
    with contextlib.suppress(Exception):
        return rng.choice([x for x in _signatures(call.op) if len(x) >= len(call.args)])
    return [""] * len(call.args)


def _change_one(call: Sample, rng: random.Random, change: Callable[..., Any]) -> Sample:
    """`change(name, value, rng)` gives an argument's new value, or None if it does not apply."""
    named = _named(call, rng)
    changed = []
    for i, value in enumerate(call.args):
        if (new := change(named[i], value, rng)) is not None:
            changed.append(replace(call, args=(*call.args[:i], new, *call.args[i + 1 :])))
    for name, value in call.kwargs.items():
        if (new := change(name, value, rng)) is not None:
            changed.append(replace(call, kwargs=call.kwargs | {name: new}))
    return rng.choice(changed)


def _is_ints(value: Any) -> bool:
    return isinstance(value, tuple | list) and {type(each) for each in value} == {int}


def _int_or_tuple(call: Sample, rng: random.Random) -> Sample:
    def change(name: str, value: Any, rng: random.Random) -> Any:
        if type(value) is int:
            return (value,)
        if _is_ints(value) and len(set(value)) == 1:
            return rng.choice([value[0], [value[0]]])

    return _change_one(call, rng, change)


def _dim_from_the_other_end(call: Sample, rng: random.Random) -> Sample:
    rank = max(tree_leaves(call.args)[0].dim(), 1)
    flip = lambda dim: dim - rank if dim >= 0 else dim + rank

    def change(name: str, value: Any, rng: random.Random) -> Any:
        if name.startswith(("dim", "axis", "source", "destination")) or name.endswith("_dim"):
            if _is_ints(value):
                return [flip(dim) if rng.random() < 0.7 else dim for dim in value]
            return flip(value) if type(value) is int else None

    return _change_one(call, rng, change)


def _number_or_tensor(call: Sample, rng: random.Random) -> Sample:
    if isinstance(call.op, OpOverload | OpOverloadPacket):
        return call  # it would read a tensor's memory for the number, before any transform

    def change(name: str, value: Any, rng: random.Random) -> Any:
        if isinstance(value, Tensor):
            return value.item() if value.dim() == 0 else None
        if type(value) is float:
            return torch.tensor(value, dtype=torch.float64)
        if type(value) is int and name in ("other", "value", "exponent", "min", "max", "n"):
            return torch.tensor(value)

    return _change_one(call, rng, change)


def _by_keyword(call: Sample, rng: random.Random) -> Sample:
    start = rng.randrange(len(call.args))
    moved = dict(zip(_named(call, rng)[start:], call.args[start:], strict=False))
    return replace(call, args=call.args[:start], kwargs=moved | call.kwargs)


def _by_position(call: Sample, rng: random.Random) -> Sample:
    kwargs, following = dict(call.kwargs), _named(call, rng)[len(call.args) :]
    moved = [kwargs.pop(name) for name in itertools.takewhile(kwargs.__contains__, following)]
    return replace(call, args=(*call.args, *moved), kwargs=kwargs)


def _other_dtype(name: str, value: Any, rng: random.Random) -> Any:
    if isinstance(value, Tensor) and value.dtype == torch.int64:
        narrow = value.to(rng.choice([torch.int32, torch.uint8]))
        return narrow if narrow.long().equal(value) else None
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.to(torch.float32 if value.dtype == torch.float64 else torch.float64)


def _zero_factor(name: str, value: Any, rng: random.Random) -> Any:
    """Some ops then ignore a tensor, even if it holds NaN."""
    return 0 if name == "beta" else None


SPELLINGS = [_int_or_tuple, _dim_from_the_other_end, _number_or_tensor, _by_keyword, _by_position]
