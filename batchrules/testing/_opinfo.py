"""Runs the checks on torch's OpInfo database.

Importing the database takes seconds and freezes `torch.backends`' flags, and a kernel may crash, so
only the process behind `_worker.Worker` imports this module.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

from batchrules._core import registry, versions
from batchrules._core.chains import Link, Stage
from batchrules.testing import _conditions, _derivatives, _layouts
from batchrules.testing._compare import Trial, plan, pose, refuses_random_op
from batchrules.testing._example import Example
from batchrules.testing._outcomes import FAILURES, Finding, Result

T = TypeVar("T")

_ENTRIES = {entry.full_name: entry for entry in op_db}
_MAX_ELEMENTS = 20_000
_SAMPLES = 60  # the most that are drawn from one entry
_VARIANT_SAMPLES = 8  # the same limit for its in-place and its complex variant
_DERIVATIVE_SAMPLES = 4  # the same limit for the checks against finite differences
_REPEATS = 6  # the least number of samples that each harder layout is tried on
# Families whose rules do not depend on which arguments are batched.
_ALIKE_FOR_ALL = "empty_batch", "counters", "zero_tangents"
# Stock refuses by design a result whose shape depends on the data. Our rules must not.
_DYNAMIC_SHAPE = re.compile(r"dynamic shape|differently shaped|aten::nonzero_numpy")


@dataclass
class _Sample:
    label: str
    example: Example
    options: frozenset[str]

    @functools.cached_property
    def conditions(self) -> frozenset[str]:
        return self.options | _conditions.of_values([rows[0] for rows in self.example.rows])


@dataclass
class _Case:
    """One sample under one transform, in one layout."""

    transform: str
    sample: _Sample
    trial: Trial

    def in_layouts(self, layouts: list[_layouts.Layout]) -> list[Self]:
        return [replace(self, trial=trial) for trial in plan(self.trial.problem, layouts)]

    def finding(self, result: Result, note: str = "") -> Finding:
        where = f"{self.sample.label}, {_layouts.describe(self.trial.layout)}{note}"
        return _finding(self.transform, result, self.sample, where, self.trial)


def names() -> list[str]:
    return sorted(_ENTRIES)


def survey(name: str, transforms: Sequence[str], stock: bool) -> list[Finding]:
    """Checks real samples with every tensor batched, which is fair to stock and to our rules."""
    cases = _survey_cases(name, tuple(transforms))
    with registry.disabled() if stock else contextlib.nullcontext():
        findings = [case.finding(case.trial.run()) for case in cases]
    return _distinct(
        x._replace(outcome="n/a") if stock and _DYNAMIC_SHAPE.search(x.detail) else x
        for x in findings
    )


@functools.lru_cache(maxsize=1)  # stock and our rules are compared with the same results
def _survey_cases(name: str, transforms: tuple[str, ...]) -> list[_Case]:
    with registry.disabled():
        return _cases(_real_examples(_ENTRIES[name]), transforms)


def check(name: str, transforms: Sequence[str]) -> list[Finding]:
    """Runs the basic checks on every sample, and the harder ones on those that reach our rules."""
    entry = _ENTRIES[name]
    findings: list[Finding] = []
    with registry.disabled():
        cases = _cases([*_real_examples(entry), *_in_place_examples(entry)], transforms)
        empty = [
            each for case in cases for each in case.in_layouts(_layouts.empty(case.trial.problem))
        ]
    reaching = _run(cases, findings)
    findings += [case.finding(case.trial.run()) for case in empty]
    if reaching:
        with registry.disabled():
            reached = [t for t in transforms if any(case.transform == t for case in reaching)]
            complex_cases = _cases(_complex_examples(entry), reached)
            cases = [*complex_cases, *_harder(reaching), *_harder(complex_cases, repeats=1)]
        _run(cases, findings)
    return _distinct(findings)


def _run(cases: list[_Case], findings: list[Finding]) -> list[_Case]:
    """Adds to `findings`, and returns the cases that reach our rules."""
    reaching = []
    for case in cases:
        result, ops = case.trial.run_and_grow()
        findings.append(case.finding(result))
        is_refused = findings[-1].outcome == "n/a"  # as random, which it is in every layout
        if not is_refused and _batched_by_us().intersection(ops):
            reaching.append(case)
    with registry.disabled():
        findings += [x.finding(x.trial.check_views(), ", views") for x in cases]
    return reaching


def _links() -> Iterator[Link]:
    return (link for op in {rule.op for rule in registry.rules()} for link in registry.chain(op))


@functools.cache
def _batched_by_us() -> set[str]:
    """Finds the ops with a rule of ours that depends on which arguments are batched."""
    return {
        link.op
        for link in _links()
        if link.stage != Stage.DERIVATIVE and link.family not in _ALIKE_FOR_ALL
    }


def check_derivatives(name: str, derivatives: Sequence[str]) -> list[Finding]:
    """Compares forward mode and second derivatives with finite differences."""
    entry = _ENTRIES[name]
    # The wrapper keeps an argument in the op's domain as it varies: symmetric, say.
    op = functools.partial(entry.gradcheck_wrapper, entry.op)
    with registry.disabled():
        samples = [each for each in _samples(entry, torch.float64) if _size(each[1]) > 1]
        examples = _examples("", op, samples, _DERIVATIVE_SAMPLES)
        turns = range(max(len(examples), len(_derivatives.SPECIAL_VALUES)) if examples else 0)
        cases = {
            f"{sample.label} {variant}": (sample, differences)
            for turn, sample in zip(turns, itertools.cycle(examples))
            for variant, differences in _derivatives.variants(sample.example, turn)
        }
    return _distinct(
        _finding(derivative, differences.check(derivative), sample, where)
        for where, (sample, differences) in cases.items()
        for derivative in derivatives
    )


def _finding(
    transform: str, result: Result, sample: _Sample, where: str, trial: Trial | None = None
) -> Finding:
    if refuses_random_op(result, sample.example):
        result = Result("n/a")
    finding = Finding(transform, result.outcome, result.detail.partition("\n")[0], where)
    if result.outcome not in FAILURES:
        return finding
    return finding._replace(conditions=sample.conditions.union(trial.conditions() if trial else ()))


def _distinct(findings: Iterable[Finding]) -> list[Finding]:
    """Drops only repeats, so that a failure which the ledger lists hides no other.

    An empty batch has no values to get wrong, so the first of each kind is enough for it.
    """
    first: dict[object, Finding] = {}
    for x in findings:
        first.setdefault(x.kind if "batch size 0" in x.conditions else x._replace(where=""), x)
    return list(first.values())


def _cases(samples: Iterable[_Sample], transforms: Sequence[str]) -> list[_Case]:
    return [
        _Case(transform, sample, trial)
        for sample in samples
        for transform in transforms
        if (problem := pose(sample.example, transform))
        for trial in plan(problem, [_layouts.basic(problem)])
    ]


def _harder(cases: list[_Case], repeats: int = _REPEATS) -> Iterator[_Case]:
    """Shares the harder layouts out among the samples. Trying every pair would take too long."""
    for transform in dict.fromkeys(case.transform for case in cases):
        group = [case for case in cases if case.transform == transform]
        stride = max(1, len(group) // repeats)
        for i, case in enumerate(group):
            yield from case.in_layouts(_layouts.harder(case.trial.problem)[i % stride :: stride])


def _real_examples(entry: Any) -> list[_Sample]:
    return _examples("", entry.op, _samples(entry, _real_dtype(entry)), _SAMPLES)


def _in_place_examples(entry: Any) -> list[_Sample]:
    if entry.inplace_variant is None:
        return []
    samples = [each for each in _samples(entry, _real_dtype(entry)) if not each[1].broadcasts_input]
    return _examples("in-place ", entry.inplace_variant, samples, _VARIANT_SAMPLES)


def _complex_examples(entry: Any) -> list[_Sample]:
    return _examples("complex ", entry.op, _samples(entry, torch.complex128), _VARIANT_SAMPLES)


def _real_dtype(entry: Any) -> torch.dtype:
    choices = torch.float64, torch.float32, torch.int64, torch.complex128
    return next((dtype for dtype in choices if entry.supports_dtype(dtype, "cpu")), torch.float64)


def _examples(
    kind: str, op: Callable[..., Any], samples: list[tuple[int, Any]], limit: int
) -> list[_Sample]:
    def call(first: Any, args: Any, kwargs: Any) -> Any:
        return op(first, *args, **kwargs)

    examples = []
    for number, sample in _random_subset(samples, limit):
        with contextlib.suppress(Exception):  # a view that reaches outside its input, say
            example = Example(call, (sample.input, sample.args, sample.kwargs))
            options = _conditions.of_options((sample.input, *sample.args), sample.kwargs)
            examples.append(_Sample(f"{kind}sample {number}", example, options))
    return examples


def _samples(entry: Any, dtype: torch.dtype) -> list[tuple[int, Any]]:
    """Lists an entry's small samples, each with its place in `sample_inputs`."""
    uninitialized = versions.is_nondeterministic(entry) or entry.name.startswith("resize_")
    if uninitialized or not entry.supports_dtype(dtype, "cpu"):
        return []
    torch.manual_seed(0)
    samples = enumerate(entry.sample_inputs("cpu", dtype, set_seed=False))
    return [(number, sample) for number, sample in samples if _size(sample) <= _MAX_ELEMENTS]


def _size(sample: Any) -> int:
    leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
    return sum(leaf.numel() for leaf in leaves if isinstance(leaf, torch.Tensor))


def _random_subset(items: list[T], limit: int) -> list[T]:
    """Draws from a fixed seed. Taking every nth sample would miss options, since those cycle."""
    order = torch.randperm(len(items), generator=torch.Generator().manual_seed(0))
    return [items[i] for i in sorted(order[:limit].tolist())]
