"""Names the facts about a call to which a ledger entry can be limited."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from batchrules.testing._example import is_continuous
from batchrules.testing._layouts import Level


def of_options(args: Sequence[Any], kwargs: Mapping[str, Any]) -> frozenset[str]:
    """Names a sample's flags and modes, as `sparse=True` or, by position, `args[5]=True`."""
    named = {f"args[{i}]": value for i, value in enumerate(args)} | dict(kwargs)
    return frozenset(f"{k}={v}" for k, v in named.items() if isinstance(v, bool | str))


def of_values(tensors: Sequence[Tensor]) -> frozenset[str]:
    numbers = list(filter(is_continuous, tensors))
    return holding(
        {
            "NaN input": any(x.isnan().any() for x in numbers),
            "inf input": any(x.isinf().any() for x in numbers),
        }
    )


def of_batch(levels: Sequence[Level], in_place: bool, shared_tangent: bool) -> frozenset[str]:
    return holding(
        {
            "batch size 0": any(level.size == 0 for level in levels),
            "a shared argument": any(None in level.in_dims for level in levels),
            "a shared tangent": shared_tangent,
            "in place": in_place,
        }
    )


def holding(facts: Mapping[str, bool]) -> frozenset[str]:
    return frozenset(name for name, holds in facts.items() if holds)
