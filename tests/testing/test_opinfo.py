"""The harness: one test for each OpInfo entry. Run one with `-k "entry[take]"`."""

import coverage_table
import planted_faults
import pytest

from batchrules._core import versions
from batchrules.testing._derivatives import DERIVATIVES
from batchrules.testing._ledger import UNEXPLAINED, Ledger
from batchrules.testing._transforms import TRANSFORMS
from batchrules.testing._worker import Worker

LEDGER = Ledger.load()
COVERAGE = coverage_table.recorded()
with Worker() as _worker:
    NAMES = _worker.names()


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_entry(worker, name):
    """It equals the loop, falls back nowhere, and dispatches no more ops as the batch grows."""
    findings = worker.check(name)
    if changes := LEDGER.changes(name, findings):
        pytest.fail("\n".join(["The results differ from the ledger:", *changes]), pytrace=False)
    if versions.IS_REFERENCE:
        advice = f"run: python scripts/coverage_table.py --only '^{name}$'"
        assert coverage_table.surveyed(findings) == COVERAGE[name][1], advice


@pytest.mark.skipif(not versions.IS_REFERENCE, reason="the table is for one version of torch")
def test_the_coverage_table_counts_every_entry():
    assert sorted(COVERAGE) == NAMES


def test_the_ledger_names_only_opinfo_entries():
    assert LEDGER.unknown(NAMES) == []


def test_the_ledger_names_only_versions_that_it_has_run_on():
    assert {version for xfail in LEDGER.xfails for version in xfail.torch} <= set(LEDGER.versions)


def test_every_expected_failure_is_explained():
    assert [xfail.op for xfail in LEDGER.xfails if xfail.reason.startswith(UNEXPLAINED)] == []


def test_every_expected_failure_names_its_message():
    assert [xfail.op for xfail in LEDGER.xfails if not xfail.match] == []


@pytest.mark.parametrize(
    ("name", "transform", "fault"),
    [
        ("argwhere", "vmap", "wrong values"),
        ("bincount", "vmap", "wrong values"),
        ("repeat_interleave", "vmap", "wrong values"),
        ("repeat_interleave", "vmap_jvp", "NaN"),
        ("linalg.lstsq", "vmap", "wrong vectors"),
        ("bincount", "vmap", "a wrong shape"),
        ("masked_select", "vmap", "a wrong dtype"),
        ("masked.mean", "vmap_jvp", "NaN"),
        ("nn.functional.embedding_bag", "vmap_vjp", "NaN"),
        ("nn.functional.conv2d", "vmap", "a wrong layout"),
        ("istft", "vmap", "a data pointer error"),
        ("nonzero", "vmap", "a dynamic shape error"),
        ("sin", "vmap", "a randomness error"),
    ],
)
def test_nothing_excuses_a_planted_fault(worker, name, transform, fault):
    findings = worker.call(planted_faults.check, name, transform, fault)
    changes = LEDGER.changes(name, [x for x in findings if "batch size 3" in x.where])
    assert [change for change in changes if "no longer" not in change]


@pytest.mark.parametrize("name", ["sin", "select", "nn.functional.linear", "linalg.cholesky"])
def test_a_differentiable_entry_is_checked_under_every_transform(worker, name):
    passed = {finding.transform for finding in worker.check(name) if finding.outcome == "ok"}
    assert passed == {*TRANSFORMS, *DERIVATIVES}


@pytest.mark.parametrize("name", ["rand_like", "randn_like", "empty_like"])
def test_what_vmap_refuses_by_design_is_not_applicable(worker, name):
    assert {finding.outcome for finding in worker.check(name)} <= {"n/a"}
