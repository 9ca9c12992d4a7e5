from pathlib import Path

import pytest
import torch

from batchrules.testing._compare import difference
from batchrules.testing._ledger import PATH, Ledger, Xfail
from batchrules.testing._outcomes import Finding

FORMAT_1 = Path(__file__).parent / "ledgers" / "format-1.toml"
EMBEDDING = "nn.functional.embedding"
SPARSE = [Finding(transform, "error", "no sparse") for transform in ("vmap_vjp", "jacrev")]


@pytest.fixture
def ledger():
    return Ledger.load(FORMAT_1)


def test_format_1_still_opens(ledger):
    reason = "sparse=True: a batch of sparse gradients has no tensor layout"
    assert ledger.versions == ("2.13", "2.14")
    assert ledger.xfails == (
        Xfail(EMBEDDING, "vmap_vjp", "error", reason, match="sparse"),
        Xfail(EMBEDDING, "jacrev", "error", reason, match="sparse"),
        Xfail("take", "vmap", "fallback", 'no rule for "take" — yet', torch=("2.14",)),
    )


def test_a_ledger_survives_being_written(ledger, tmp_path):
    (tmp_path / "copy.toml").write_text(ledger.dumps(), encoding="utf-8")
    assert Ledger.load(tmp_path / "copy.toml") == ledger


def test_the_shipped_ledger_is_as_the_command_would_write_it():
    assert Ledger.load().dumps() == PATH.read_text(encoding="utf-8")


def test_expected_failures_and_passes_are_no_change(ledger):
    assert ledger.changes(EMBEDDING, [*SPARSE, Finding("vmap", "ok"), Finding("vmap", "n/a")]) == []


def test_an_unexpected_pass_is_a_change(ledger):
    (change,) = ledger.changes(EMBEDDING, [SPARSE[0], Finding("jacrev", "ok")])
    assert "jacrev: no longer error" in change


def test_another_outcome_is_a_change(ledger):
    stale, new = ledger.changes(EMBEDDING, [SPARSE[0], Finding("jacrev", "wrong", "sparse")])
    assert "no longer error" in stale and "jacrev: wrong" in new


@pytest.mark.parametrize("other", [("fallback", "sparse"), ("error", "another cause")])
def test_an_expected_failure_hides_no_other(ledger, other):
    (change,) = ledger.changes(EMBEDDING, [*SPARSE, Finding("jacrev", *other)])
    assert ": ".join(other) in change


@pytest.mark.parametrize(
    ("conditions", "detail", "is_explained"),
    [
        ({"batch size 0", "sparse=True", "in place"}, "RuntimeError: no strides", True),
        ({"batch size 0"}, "RuntimeError: no strides", False),
        ({"batch size 0", "sparse=True"}, "RuntimeError: no storage", False),
    ],
)
def test_a_match_may_start_with_conditions_that_must_all_hold(conditions, detail, is_explained):
    xfail = Xfail("take", "vmap", "error", "why", "batch size 0, sparse=True: no strides")
    finding = Finding("vmap", "error", detail, conditions=frozenset(conditions))
    assert xfail.explains(finding) == is_explained


@pytest.mark.parametrize(("match", "is_explained"), [("Error: no", True), ("sparse", False)])
def test_any_other_match_is_text_in_the_message_alone(match, is_explained):
    finding = Finding("vmap", "error", "Error: no strides", conditions=frozenset({"sparse=True"}))
    assert Xfail("take", "vmap", "error", "why", match).explains(finding) == is_explained


@pytest.mark.parametrize(
    "spoil", [lambda y: y + 1, lambda y: y * torch.nan, lambda y: y[:, :0], lambda y: y.float()]
)
def test_no_shipped_entry_excuses_a_wrong_result_of_an_ordinary_call(spoil):
    loop = torch.ones(3, 2, dtype=torch.float64)
    detail = difference([spoil(loop)], [loop])
    xfails = Ledger.load().xfails
    assert [x for x in xfails if x.explains(Finding(x.transform, "wrong", detail))] == []


def test_an_entry_holds_only_on_its_torch_versions(ledger):
    looped = [Finding("vmap", "fallback")]
    assert not ledger.changes("take", looped, "2.14") and not ledger.changes("take", [], "2.13")
    assert ledger.changes("take", looped, "2.13") and ledger.changes("take", [], "2.14")
    assert ledger.unknown([EMBEDDING], "2.13") == []
    assert ledger.unknown([EMBEDDING], "2.14") == ["take"]


def test_an_update_passes_and_leaves_other_versions_as_they_were(ledger):
    results = {EMBEDDING: SPARSE[:1], "sin": [Finding("vmap", "wrong", "off by one")]}
    updated = ledger.updated(results, "2.15")
    assert updated.versions == ("2.13", "2.14", "2.15")
    assert not any(updated.changes(op, found, "2.15") for op, found in results.items())
    assert not updated.changes(EMBEDDING, SPARSE, "2.13") and not updated.changes("sin", [], "2.13")
    assert updated.xfails[-1].reason == "unexplained: off by one"


def test_an_update_drops_an_entry_that_holds_on_no_version(ledger):
    assert {xfail.op for xfail in ledger.updated({"take": []}, "2.14").xfails} == {EMBEDDING}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "its format is 2, but this batchrules reads 1"),
        ("format = 1", "", "its format is missing"),
        ("format = 1", "format =", "line 2"),
        ('"jacrev"', '"hessian"', "transforms must be among vmap,"),
        ('["vmap"]', '"vmap"', "transforms must be a list"),
        ('"fallback"', '"ok"', "outcome must be one of fallback,"),
        ('["2.14"]', "[2.14]", "torch must be a list of strings"),
        ("match =", "matches =", "matches is not a field"),
        ('reason = "no', '# "no', "reason is missing"),
    ],
)
def test_a_bad_ledger_is_refused_with_its_path_and_fault(tmp_path, old, new, message):
    path = tmp_path / "bad.toml"
    path.write_text(FORMAT_1.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    with pytest.raises(ValueError, match=f"bad.toml: .*{message}"):
        Ledger.load(path)
