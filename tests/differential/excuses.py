"""The failures that are no fault of a rule: what vmap must refuse, and what the manual lists."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from differential.compositions import Derivative, Layer
from differential.draws import Draw

from batchrules.testing import _conditions
from batchrules.testing._compare import refuses_random_op, writes_batch_into_shared
from batchrules.testing._layouts import Level
from batchrules.testing._ledger import TORCH, Ledger, matches
from batchrules.testing._outcomes import Finding, Result


class Known(NamedTuple):
    ops: str  # a pattern for the whole name
    outcome: str
    match: str  # as in the ledger, with the conditions that `conditions` adds
    reason: str


# The manual names each, most under "Corner cases" in docs/differences.md.
KNOWN = [
    Known(
        ".*",
        "error",
        "a batched scalar: .item()",
        "vmap cannot read a batched scalar as a number",
    ),
    Known(
        ".*embedding_bag",
        "wrong",
        "scale_grad_by_freq=True, reverse mode: differs in",
        "the loop divides by the count of another index",
    ),
    Known(
        ".*grid_sample.*",
        "wrong",
        "reverse mode, NaN or inf in tensor 1: differs in",
        "the loop's gradient reads out of bounds",
    ),
    Known(
        "gru|lstm|rnn_tanh",
        "wrong",
        "reverse mode, a strided input: view can merge dims 1 and 0",
        "a weight's gradient is contiguous",
    ),
    Known(
        ".*",
        "error",
        "inf input: failed to converge",
        "with inf, LAPACK may return NaN or give up",
    ),
    Known(
        "special.*_polynomial_.*",
        "wrong",
        "NaN or inf in tensor 1: differs in",
        "the kernel takes the degree for any integer",
    ),
    Known(
        ".*(batch|group|instance|layer|rms)_norm.*",
        "wrong",
        "inf input: only where vmap gave inf and the loop NaN",
        "the weight is applied in another order",
    ),
    Known(
        "(lin|log)space.*",
        "wrong",
        "a derivative of vmap: only where the loop gave 0",
        "the loop drops the derivative of a range's ends",
    ),
    Known(
        "signal.windows.*",
        "wrong",
        "a derivative of vmap: differs in",
        "the loop drops the part of the derivative that passes through a range's ends",
    ),
    Known(
        ".*",
        "error",
        "forward mode in vmap, an expanded input: more than one element",
        "torch lays a tangent out as its primal",
    ),
    Known(
        ".*gaussian_nll_loss",
        "error",
        "a batched scalar, a shared argument: aten::clamp_.Tensor would write in-place",
        "torch's Python clamps a copy of the variance in place, here by a batched eps",
    ),
]


def reason(drawn: Draw, result: Result) -> str:
    """Why a failure does not count. It is empty if it does."""
    if refuses_random_op(result, drawn.example):
        return "vmap refuses a random op"
    if writes_batch_into_shared(result, drawn.example, drawn.levels, shares_tangent(drawn.layers)):
        return "vmap refuses to write to a shared tensor"
    facts = conditions(drawn)
    finding = Finding("", result.outcome, result.detail, conditions=facts)
    for known in KNOWN:
        applies = re.fullmatch(known.ops, drawn.name) and known.outcome == result.outcome
        if applies and matches(known.match, finding):
            return known.reason
    found = [finding._replace(transform=each) for each in transforms(drawn.layers)]
    listed = (x for x in _ledger().xfails if x.op == drawn.name and x.holds_on(TORCH))
    return next((x.reason for x in listed if any(map(x.explains, found))), "")


_ledger = functools.cache(Ledger.load)


def transforms(layers: Sequence[Layer]) -> set[str]:
    """The ledger's transforms that a composition contains. `layers` are outermost first."""
    found = {"vmap"} if isinstance(layers[-1], Level) else set()
    for layer in layers:
        if isinstance(layer, Derivative):
            own = {"jvp": ["jvp"], "jacfwd": ["jvp", "vmap_jvp"], "jacrev": ["jacrev"]}
            found.update(own.get(layer.kind, []))
    for outer, inner in itertools.combinations(layers, 2):
        if isinstance(inner, Level):
            continue
        if isinstance(outer, Level):
            found.add("vmap_jvp" if inner.is_forward else "vmap_vjp")
        else:
            found.add("_".join("jacfwd" if x.is_forward else "jacrev" for x in (outer, inner)))
    return found


def shares_tangent(layers: Sequence[Layer]) -> bool:
    """Whether a vmap encloses a forward derivative, and its examples share the tangent."""
    return any(
        isinstance(outer, Level)
        and isinstance(inner, Derivative)
        and (inner.kind == "jacfwd" or (inner.kind == "jvp" and not inner.follows))
        for outer, inner in itertools.combinations(layers, 2)
    )


def conditions(drawn: Draw) -> frozenset[str]:
    """The ledger's conditions, and those that only a draw can meet."""
    pairs = list(itertools.combinations(drawn.layers, 2))
    ranks = [rows[0].dim() for rows in drawn.example.rows]
    batched = {i for x in drawn.levels for i, dim in enumerate(x.in_dims) if dim is not None}
    facts = {
        "a batched scalar": any(ranks[i] == 0 for i in batched),
        "reverse mode": any(not x.is_forward for x in drawn.derivatives),
        "forward mode in vmap": "vmap_jvp" in transforms(drawn.layers),
        "a derivative of vmap": any(
            isinstance(outer, Derivative) and isinstance(inner, Level) for outer, inner in pairs
        ),
        "an expanded input": any(0 in x.stride() for x in drawn.tensors),
        "a strided input": not all(x.is_contiguous() for x in drawn.tensors),
    }
    for i, x in enumerate(drawn.tensors):
        facts[f"NaN or inf in tensor {i}"] = not x.isfinite().all()
    return drawn.options.union(
        _conditions.holding(facts),
        _conditions.of_values(drawn.tensors),
        _conditions.of_batch(
            drawn.levels, bool(drawn.example.mutated), shares_tangent(drawn.layers)
        ),
    )
