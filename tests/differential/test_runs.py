import pytest
from differential import runs

from batchrules.testing._outcomes import Result


def results(reason, count):
    return [(Result("n/a", reason), "")] * count + [(Result("ok"), "")] * (300 - count)


@pytest.mark.parametrize(
    ("reason", "usual", "too_many"),
    [
        ("the loop cannot run it", 40, 55),
        ("there is no reference", 10, 16),
        ("rounding decides the loop's result", 1, 2),
        ("the reason of some ledger entry", 2, 4),
    ],
)
def test_a_run_fails_if_it_judges_fewer_draws_than_usual(reason, usual, too_many):
    assert list(runs.excesses(results(reason, usual))) == []
    (line,) = runs.excesses(results(reason, too_many))
    assert line.startswith(f"{too_many} draws were not judged")
