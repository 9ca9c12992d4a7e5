import warnings

import pytest
import torch
import torch.nn.functional as F
from loop_checks import Counted, assert_same, branch, check, looped, signed, unbatchable

import batchrules


def test_each_group_runs_once():
    f = lambda x, kind: x * kind.item()
    check(f, torch.randn(30, 2), torch.arange(30) % 3, calls=4, splits=1)


def test_a_group_may_split_again():
    f = lambda x, a, b: (x.sin() if b else x.cos()) if a else x
    rows = torch.arange(32)
    check(f, torch.randn(32, 2), rows % 2, rows % 4 > 1, calls=5, splits=2)


def test_one_example_that_differs_is_no_last_resort():
    check(branch, torch.tensor([[1.0], [2.0], [-3.0], [4.0]]), calls=3, splits=1)


def test_only_the_group_that_cannot_be_batched_loops():
    f, xs = lambda x: unbatchable(x) if x.sum() > 0 else x * 2, signed(3)
    with batchrules.audit() as report:
        assert_same(batchrules.vmap(f)(xs), looped(f)(xs))
    assert sum(report.loops.values()) == 3


def test_examples_that_all_differ_cost_one_more_call_than_a_loop():
    check(lambda x: x * x.item(), torch.randn(20), calls=21, loops=True)


def test_it_gives_up_splitting_off_one_example_at_a_time():
    def f(n):
        steps = n * 0
        while steps < n:
            steps = steps + 1
        return steps

    counted = Counted(f)
    with batchrules.audit() as report:
        assert_same(batchrules.vmap(counted)(torch.arange(40)), torch.arange(40))
    assert report.loops and counted.calls < 60


def test_a_function_that_looped_is_batched_again_once_it_can_be():
    f, xs = Counted(lambda x: x * x.item()), torch.randn(32)
    with batchrules.audit():
        for _ in range(2):
            assert_same(batchrules.vmap(f)(xs), xs * xs)
    with batchrules.audit(strict=True):
        for _ in range(2):
            f.calls = 0
            assert_same(batchrules.vmap(f)(torch.ones(32)), torch.ones(32))
    assert f.calls == 1


@pytest.mark.filterwarnings("ignore:.*one at a time")
def test_the_number_of_calls_does_not_depend_on_earlier_loops():
    f, counts = Counted(lambda n: torch.arange(n).sum()), []
    for sizes in [torch.arange(16)] * 3 + [torch.full((16,), 3)]:
        f.calls = 0
        assert batchrules.vmap(f)(sizes).equal(sizes * (sizes - 1) // 2)
        counts.append(f.calls)
    assert counts == [17, 17, 17, 1]


def test_a_result_that_cannot_be_allocated_is_refused_after_one_example():
    f = Counted(unbatchable)
    with pytest.raises(RuntimeError, match="allocate"):
        batchrules.vmap(f)(torch.ones(1, 500).expand(1 << 40, 500))
    assert f.calls == 2


def test_bad_input_in_a_large_chunk_gets_a_short_note_that_names_the_example():
    labels = torch.zeros(3000, dtype=torch.long).index_fill(0, torch.tensor(2345), 7)
    with pytest.raises(RuntimeError, match="of example 345") as caught:
        batchrules.vmap(lambda label: F.one_hot(label, 3), chunk_size=1000)(labels)
    (note,) = caught.value.__notes__
    assert "example 2345 of the batch" in note and len(note) < 300


def test_an_ops_error_in_the_loop_names_the_example():
    matrices = torch.stack([torch.eye(2), torch.eye(2), -torch.eye(2)])
    with pytest.raises(torch.linalg.LinAlgError) as caught:
        batchrules.vmap(torch.linalg.cholesky)(matrices)
    assert caught.value.__notes__ == ["batchrules.vmap: this was raised by example 2 of the batch."]


@pytest.mark.parametrize("vmap", [torch.vmap, batchrules.vmap])
def test_a_while_loop_on_an_empty_batch_ends_in_an_error(vmap):
    def wait(x):
        while not x > 0:
            pass
        return x

    with pytest.raises(RuntimeError, match="the batch is empty"):
        vmap(wait)(torch.ones(0))


def test_a_last_resort_loop_warns_once_at_the_users_line():
    f, xs = lambda x: x * x.numpy().sum(), signed(3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            batchrules.vmap(f)(xs)
    (warning,) = caught
    assert warning.filename == __file__
    assert f"test_groups.py:{f.__code__.co_firstlineno}" in str(warning.message)


def test_a_method_warns_once_too():
    class Model:
        def forward(self, x):
            return unbatchable(x)

    model = Model()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            batchrules.vmap(model.forward)(signed(3))
    assert len(caught) == 1


def test_a_split_does_not_warn(recwarn):
    batchrules.vmap(branch)(signed(3))
    assert not recwarn


def test_of_several_errors_the_first_examples_is_raised():
    def f(x, number):
        raise ValueError(f"{bool(x.sum() < 0)} {number.item()}")

    with pytest.raises(ValueError, match="False 0"):
        batchrules.vmap(f)(signed(3), torch.arange(6))


def test_bad_input_in_a_group_says_which_examples_it_holds():
    f = lambda x, label: F.one_hot(label, 3) if x.sum() > 0 else label.expand(3)
    with pytest.raises(RuntimeError, match="of example 2") as caught:
        batchrules.vmap(f)(signed(3), torch.tensor([0, 0, 0, 0, 0, 7]))
    assert "0, 3, 5" in caught.value.__notes__[0]
