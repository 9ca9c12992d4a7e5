"""Whatever holds a module's state, an abandoned attempt leaves no trace in it."""

import collections
import copy

import pytest
import torch
from loop_checks import assert_same, branch, signed, unbatchable
from torch import nn

from batchrules import clipped_grad, per_sample_grad

pytestmark = pytest.mark.filterwarnings("ignore:.*one at a time")


class Holder(nn.Module):
    def __init__(self, step, held):
        super().__init__()
        self.step, self.held = step, held

    def forward(self, x):
        return x * self.step(self.held, x)


def rotates(held, x):
    held.rotate()
    return held[0]


def adds_to_a_set(held, x):
    held.add(len(held))
    return len(held)


def moves_an_item(held, x):
    held[1].append(held[0].pop())
    return len(held[1])


def renames_a_key(held, x):
    (key,) = held
    held[key + 1] = held.pop(key)
    return key


def replaces_the_first_key(held, x):
    first = next(iter(held))
    held[first + 10] = held.pop(first) + 1
    return first


@pytest.mark.parametrize("after", [branch, unbatchable])
@pytest.mark.parametrize(
    ("step", "held"),
    [
        (rotates, collections.deque([1, 2, 3, 4, 5])),
        (adds_to_a_set, set()),
        (adds_to_a_set, {0}),
        (moves_an_item, ([1, 2], [])),
        (renames_a_key, {1: True}),
        (replaces_the_first_key, {1: 1, 2: 2}),
    ],
)
def test_an_edit_of_a_container_is_made_once(step, held, after):
    model, twin = (Holder(step, copy.deepcopy(held)) for _ in range(2))
    w, xs = signed(3)[0], signed(3)
    got = per_sample_grad(lambda w, x: (model(w) * after(x)).sum())(w, xs)
    assert_same(got, twin(torch.stack([after(x) for x in xs])))
    assert repr(model.held) == repr(twin.held)


def test_a_refusal_restores_the_order_of_a_dict_and_names_it():
    def step(held, x):
        del held["first"]
        held["last"] = x.detach()
        return 1

    model = nn.Sequential(Holder(step, {"first": 1, "second": 2}))
    with pytest.raises(RuntimeError, match=r"an example changes 0\.held,"):
        clipped_grad(lambda w, x: model(w * x).sum(), 1)(signed(3)[0], signed(3))
    assert list(model[0].held.items()) == [("first", 1), ("second", 2)]


class Steps(nn.Module):
    def __init__(self, reads_example: bool):
        super().__init__()
        self.reads_example = reads_example
        self.register_buffer("total", torch.zeros(3, dtype=torch.double))

    def forward(self, x):
        if self.reads_example:
            self.total = self.total + x.detach()
        else:
            self.total = self.total + 1
        return x * self.total


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("after", [branch, unbatchable])
def test_a_scripted_module_keeps_its_buffers_as_any_other(after):
    counts, sums = (torch.jit.script(nn.Sequential(Steps(x))) for x in (False, True))
    w, xs = signed(3)[0], signed(3)
    step = lambda model: clipped_grad(lambda w, x: (model(w * x) * after(x)).sum(), 1)(w, xs)
    step(counts)
    with pytest.raises(RuntimeError, match=r"an example changes 0\.total,"):
        step(sums)
    assert [next(x.buffers()).tolist() for x in (counts, sums)] == [[1, 1, 1], [0, 0, 0]]


def test_an_error_undoes_an_edit_that_went_through_numpy():
    def step(held, x):
        values = x.detach().numpy()
        held.numpy()[:] += values
        raise ValueError("diverged")

    model = Holder(step, torch.zeros(3, dtype=torch.double))
    with pytest.raises(ValueError, match="diverged"):
        clipped_grad(lambda w, x: model(w * x).sum(), 1)(signed(3)[0], signed(3))
    assert not model.held.any()


@pytest.mark.parametrize("numpy_first", [False, True])
@pytest.mark.parametrize(
    "edit", [lambda x: x.add_(1), lambda x: x[1:].add_(1), lambda x: setattr(x, "data", x + 1)]
)
def test_an_op_does_not_hide_an_edit_that_went_through_numpy(edit, numpy_first):
    def step(held, x):
        value = x.detach().numpy()[0]
        if not numpy_first:
            edit(held)
        held.numpy()[0] += value
        if numpy_first:
            edit(held)
        return 1

    model = Holder(step, torch.zeros(3, dtype=torch.double))
    with pytest.raises(RuntimeError, match="an example changes held"):
        clipped_grad(lambda w, x: model(w * x).sum(), 1)(signed(3)[0], signed(3))
    assert not model.held.any()
