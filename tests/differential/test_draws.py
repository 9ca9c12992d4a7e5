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


@pytest.mark.parametrize("first", range(FIRST, LAST + 1, BLOCK))
def test_drawn_calls_equal_a_loop_of_stock(worker, first):
    seeds = range(first, min(first + BLOCK, LAST + 1))
    keys = worker.call(runs.in_worker, "choose", seeds, NAME)
    results = runs.run(worker, keys)
    if failures := list(runs.failures(keys, results)):
        pytest.fail("\n".join(failures), pytrace=False)
    if not NAME and len(seeds) == BLOCK:  # else a fault in the drawing could pass for success
        assert sum(result.outcome == "ok" for result, _ in results) > BLOCK * 2 // 3


@pytest.mark.skipif("BATCHRULES_DRAWS" in os.environ, reason="only the named draws run")
@pytest.mark.parametrize("fault", faulty_rules.FAULTS)
def test_it_finds_a_rule_that(worker, fault):
    keys = [("flip", seed) for seed in range(30)]
    results = worker.call(faulty_rules.check, fault, keys)
    assert any("BATCHRULES_DRAWS=flip:" in each for each in runs.failures(keys, results))
