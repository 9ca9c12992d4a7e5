from collections import OrderedDict, UserDict, defaultdict, namedtuple
from types import MappingProxyType

import pytest
import torch
from gradient_checks import rand
from torch.testing import assert_close
from transformers import BatchEncoding, BatchFeature

import batchrules
from batchrules import clipped_grad, per_sample_grad

routes = pytest.mark.parametrize("batched", [True, False], ids=["batched", "looped"])


class AttributeDict(dict):
    def __init__(self, items):
        super().__init__(items)
        self.__dict__ = self


class FrozenDict(dict):
    def __setitem__(self, key, value):
        raise TypeError("it is frozen")


def gradients(read, batch, batched):
    """The result should be the stack of what `read` finds in each example."""

    def fn(w, example):
        x = read(example)
        return (w * (x if batched else torch.from_numpy(x.numpy()))).sum()

    with batchrules.audit(strict=batched):
        return per_sample_grad(fn, 3)(rand(3), batch)


@routes
@pytest.mark.parametrize(
    "kind",
    [
        BatchEncoding,
        BatchFeature,
        UserDict,
        OrderedDict,
        MappingProxyType,
        FrozenDict,
        lambda items: defaultdict(list, items),
    ],
)
def test_any_mapping_is_a_batch_and_is_left_as_it_was(kind, batched):
    x, y = rand(5, 3), rand(5)
    batch = kind({"x": x, "y": y})
    assert_close(gradients(lambda e: (lambda x, y: x * y)(**e), batch, batched), x * y[:, None])
    assert batch["x"] is x


@routes
@pytest.mark.parametrize("kind", [BatchEncoding, BatchFeature, AttributeDict])
def test_an_attribute_gives_one_examples_item(kind, batched):
    x = rand(5, 3)
    batch = kind({"x": x})
    assert_close(gradients(lambda example: example.x, batch, batched), x)
    assert batch.x is x


@routes
def test_mappings_may_nest_in_each_other_and_in_tuples(batched):
    x = rand(5, 3)
    batch = namedtuple("Pair", "text label")(UserDict(inner=[BatchEncoding({"x": x})]), rand(5))
    assert_close(gradients(lambda example: example.text["inner"][0].x, batch, batched), x)


@routes
def test_loss_fn_may_pop_an_item(batched):
    x = rand(5, 3)
    batch = BatchEncoding({"x": x})
    assert_close(gradients(lambda example: example.pop("x"), batch, batched), x)
    assert "x" in batch


@pytest.mark.parametrize(
    ("items", "error", "message"),
    [
        ({"ids": [[1, 2], [3, 4]]}, TypeError, r"batch\[0\]\['ids'\]\[0\]\[0\] is of type int"),
        ({"x": rand(2), "y": rand(3)}, ValueError, r"batch\[0\]\['y'\] has 3 examples"),
        ({}, TypeError, "no batch"),
    ],
)
def test_a_bad_item_of_a_mapping_is_named(items, error, message):
    with pytest.raises(error, match=message):
        clipped_grad(lambda w, example: w.sum(), 1.0)(rand(3), BatchEncoding(items))
