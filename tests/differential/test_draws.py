"""The differential test. docs/contributing.md says how to run it long, and how to replay a draw."""

import os

import pytest
from differential import faulty_rules, runs

from batchrules.testing._worker import Worker

BLOCK = 100
NAME, _, SEEDS = os.environ.get("BATCHRULES_DRAWS", "0-299").rpartition(":")
FIRST, LAST = int(SEEDS.split("-")[0]), int(SEEDS.split("-")[-1])


@pytest.fixture(scope="module")
def worker():
    with Worker() as worker:
        yield worker


def test_drawn_calls_equal_a_loop_of_stock(worker):
    keys = worker.call(runs.in_worker, "choose", range(FIRST, LAST + 1), NAME)
    blocks = (keys[i : i + BLOCK] for i in range(0, len(keys), BLOCK))
    results = [result for block in blocks for result in runs.run(worker, block)]
    not_judged = runs.not_judged(results)
    print(f"Of {len(keys)} draws, {not_judged.total()} were not judged:")
    print(*(f"{count:6}  {reason}" for reason, count in not_judged.most_common()), sep="\n")
    excesses = [] if NAME else runs.excesses(results)  # one op has shares of its own
    if failures := [*runs.failures(keys, results), *excesses]:
        pytest.fail("\n".join(failures), pytrace=False)
    if not_judged.total() == len(keys):
        pytest.skip(f"no draw was judged: {results[0][0].detail}")


@pytest.mark.skipif("BATCHRULES_DRAWS" in os.environ, reason="only the named draws run")
@pytest.mark.parametrize("fault", faulty_rules.FAULTS)
def test_it_finds_a_rule_that(worker, fault):
    name, _, _, seeds = faulty_rules.FAULTS[fault]
    keys = [(name, seed) for seed in range(seeds)]
    results = worker.call(faulty_rules.check, fault, keys)
    assert any(f"BATCHRULES_DRAWS={name}:" in each for each in runs.failures(keys, results))
