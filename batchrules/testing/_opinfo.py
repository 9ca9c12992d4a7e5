"""Runs the checks on torch's OpInfo database.

Importing the database takes seconds and freezes `torch.backends`' flags, and a kernel may crash, so
only the process behind `_worker.Worker` imports this module.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.testing._internal.common_methods_invocations import op_db

from batchrules import _registry
from batchrules.testing import _layouts
from batchrules.testing._compare import Trial, plan, pose
from batchrules.testing._example import Example
from batchrules.testing._outcomes import Finding, Result

T = TypeVar("T")

_ENTRIES = {entry.full_name: entry for entry in op_db}
_MAX_ELEMENTS = 20_000
_SAMPLES = 60  # of an entry at most, spread over all that it has
_VARIANT_SAMPLES = 8  # the same for its in-place and its complex variant
_REPEATS = 6  # the least number of samples that each harder layout is tried on
_UNINITIALIZED = re.compile(r"resize_")
# What vmap refuses by design: a random op that was given no `randomness`, and a result whose shape
# depends on the data.
_BY_DESIGN = re.compile(
    r"randomness error mode|random operation|dynamic shape|differently shaped|aten::nonzero_numpy"
)


@dataclass
class _Case:
    """One sample under one transform, in one layout."""

    transform: str
    label: str
    trial: Trial

    def finding(self, result: Result) -> Finding:
        if result.outcome == "error" and _BY_DESIGN.search(result.detail):
            result = Result("n/a")
        where = f"{self.label}, {_layouts.describe(self.trial.layout)}"
        return Finding(self.transform, result.outcome, result.detail.partition("\n")[0], where)


def names() -> list[str]:
    return sorted(_ENTRIES)


def survey(name: str, transforms: Sequence[str], stock: bool) -> list[Finding]:
    """The one check that suits stock and our rules alike: real samples, every tensor batched."""
    entry = _ENTRIES[name]
    with _registry.disabled():
        cases = _cases(_real_examples(entry), transforms)
        if stock:
            return _distinct(case.finding(case.trial.run()) for case in cases)
    return _distinct(case.finding(case.trial.run()) for case in cases)


def check(name: str, transforms: Sequence[str]) -> list[Finding]:
    """Every check: the harder ones go to the samples that reach a rule of ours."""
    entry = _ENTRIES[name]
    findings: list[Finding] = []
    with _registry.disabled():
        cases = _cases([*_real_examples(entry), *_in_place_examples(entry)], transforms)
        empty = [each for case in cases for each in _in_layouts(case, _layouts.empty)]
    ours = {rule.op for rule in _registry.rules() if rule.family != "empty_batch"}
    reaching = []
    for case in cases:
        result, ops = case.trial.run_and_grow()
        findings.append(case.finding(result))
        if ours.intersection(ops):
            reaching.append(case)
    findings += [case.finding(case.trial.run()) for case in empty]
    if reaching:
        with _registry.disabled():
            reached = [t for t in transforms if any(case.transform == t for case in reaching)]
            complex_cases = _cases(_complex_examples(entry), reached)
            cases = [*complex_cases, *_harder(reaching), *_harder(complex_cases, repeats=1)]
        findings += [case.finding(case.trial.run_and_grow()[0]) for case in cases]
    return _distinct(findings)


def _distinct(findings: Iterable[Finding]) -> list[Finding]:
    """The first of each kind. Messages that differ only in their numbers are of one kind."""
    kinds: dict[tuple[str, str, str], Finding] = {}
    for finding in findings:
        words = re.sub(r"\(.*?\)|\[.*?\]|-?\b\d[\d.e+-]*", "", finding.detail)
        kinds.setdefault((finding.transform, finding.outcome, words), finding)
    return list(kinds.values())


def _cases(examples: Iterable[tuple[str, Example]], transforms: Sequence[str]) -> list[_Case]:
    return [
        _Case(transform, label, trial)
        for label, example in examples
        for transform in transforms
        if (problem := pose(example, transform))
        for trial in plan(problem, [_layouts.basic(problem)])
    ]


def _in_layouts(case: _Case, layouts: Callable[..., list[_layouts.Layout]]) -> list[_Case]:
    problem = case.trial.problem
    return [_Case(case.transform, case.label, trial) for trial in plan(problem, layouts(problem))]


def _harder(cases: list[_Case], repeats: int = _REPEATS) -> Iterator[_Case]:
    """The samples take turns at the harder layouts, so that the cost is not their product."""
    for transform in dict.fromkeys(case.transform for case in cases):
        group = [case for case in cases if case.transform == transform]
        stride = max(1, len(group) // repeats)
        for i, case in enumerate(group):
            share = slice(i % stride, None, stride)
            yield from _in_layouts(case, lambda p, share=share: _layouts.harder(p)[share])


def _real_examples(entry: Any) -> list[tuple[str, Example]]:
    return _examples(entry, entry.op, _real_dtype(entry), _SAMPLES, "")


def _in_place_examples(entry: Any) -> list[tuple[str, Example]]:
    op = entry.inplace_variant
    return _examples(entry, op, _real_dtype(entry), _VARIANT_SAMPLES, "in-place ") if op else []


def _complex_examples(entry: Any) -> list[tuple[str, Example]]:
    return _examples(entry, entry.op, torch.complex128, _VARIANT_SAMPLES, "complex ")


def _real_dtype(entry: Any) -> torch.dtype:
    choices = torch.float64, torch.float32, torch.int64, torch.complex128
    return next((dtype for dtype in choices if entry.supports_dtype(dtype, "cpu")), torch.float64)


def _examples(
    entry: Any, op: Callable[..., Any], dtype: torch.dtype, limit: int, kind: str
) -> list[tuple[str, Example]]:
    if entry.has_nondeterministic_output or _UNINITIALIZED.match(entry.name):
        return []
    examples = []
    for number, sample in _spread(_samples(entry.full_name, dtype), limit):
        try:
            example = Example(lambda x, args, kwargs: op(x, *args, **kwargs), sample)
        except Exception:  # an in-place op cannot broadcast its input, say
            continue
        examples.append((f"{kind}sample {number}", example))
    return examples


@functools.lru_cache(maxsize=1)
def _samples(name: str, dtype: torch.dtype) -> list[tuple[int, tuple[Any, ...]]]:
    """The small ones, each with its place in `sample_inputs`."""
    entry = _ENTRIES[name]
    if not entry.supports_dtype(dtype, "cpu"):
        return []
    torch.manual_seed(0)
    samples = [
        (s.input, s.args, s.kwargs) for s in entry.sample_inputs("cpu", dtype, set_seed=False)
    ]
    return [(i, sample) for i, sample in enumerate(samples) if _size(sample) <= _MAX_ELEMENTS]


def _size(sample: Any) -> int:
    leaves = torch.utils._pytree.tree_leaves(sample)
    return sum(leaf.numel() for leaf in leaves if isinstance(leaf, torch.Tensor))


def _spread(items: list[T], limit: int) -> list[T]:
    """Samples come as products of options, and an even stride would keep hitting the same ones."""
    order = torch.randperm(len(items), generator=torch.Generator().manual_seed(0))
    return [items[i] for i in sorted(order[:limit].tolist())]
