import pytest
import torch
from loop_checks import Counted, assert_same, check, check_gradients, looped
from simulated_device import to_simulated
from torch.func import grad, jacfwd

import batchrules

LABELS = torch.tensor([0, 2, -1, 1, -3, 2])
INDICES = {
    "first": lambda i: i,
    "int32": lambda i: i.int(),
    "last": lambda i: (..., i),
    "after an integer": lambda i: (1, i),
    "two": lambda i: (i, -1 - i),
    "apart": lambda i: (i, slice(1, 3), i),
    "new dims": lambda i: (None, slice(None), i, None),
    "empty ellipsis": lambda i: (i, 0, ..., i),
}


def cubes():
    return torch.randn(6, 3, 4, 3, dtype=torch.double)


@pytest.mark.parametrize("name", INDICES)
@pytest.mark.parametrize("dim", [0, None])
def test_reading_by_a_label_needs_no_split(name, dim):
    xs = cubes() if dim == 0 else cubes()[0]
    check_gradients(lambda x, i: x[INDICES[name](i)], xs, LABELS, in_dims=(dim, 0), splits=0)


@pytest.mark.parametrize("name", INDICES)
@pytest.mark.parametrize(
    "value", [lambda v: v, lambda v: v.view(1, 1, 1, 1, 1), lambda v: v.float(), lambda v: 0.1]
)
def test_writing_by_a_label_needs_no_split(name, value):
    def f(x, v, i):
        x = x * v
        x[INDICES[name](i)] = value(v)
        return x

    check_gradients(f, cubes(), torch.arange(6.0).double(), LABELS, argnums=(0, 1), splits=0)


@pytest.mark.parametrize("name", INDICES)
def test_adding_at_a_label_of_a_fresh_tensor_needs_no_split(name):
    def f(x, i):
        out = torch.zeros(3, 4, 3, dtype=x.dtype)
        out[INDICES[name](i)] += x[INDICES[name](i)]
        out[0] *= 2
        return out

    check_gradients(f, cubes(), LABELS, splits=0)


def test_forward_mode_needs_no_split():
    check(jacfwd(lambda x, i: x[i].sin()), torch.randn(6, 3), LABELS, splits=0)


def test_a_later_call_gathers_at_once():
    f = Counted(grad(lambda x, i: x[i]))
    batchrules.vmap(f)(torch.randn(6, 3), LABELS)
    f.calls = 0
    batchrules.vmap(f)(torch.randn(6, 3), LABELS)
    assert f.calls == 1


def edits_the_view(x, i):
    x = x.clone()
    x[i].mul_(2)
    return x


def edits_the_base(x, i):
    x = x.clone()
    row = x[i]
    x.mul_(2)
    return row


def swaps(x, i):
    x = x.clone()
    x[0], x[i] = x[i], x[0]
    return x


def edits_the_view_after_putting_it_back(x, i):
    x = x.clone()
    row = x[i]
    row += 1
    x[i] = row
    row *= 3
    return x


def edits_the_view_and_puts_it_elsewhere(x, i):
    x = x.clone()
    row = x[i]
    row += 1
    x[(i + 1) % 3] = row
    return x


def edits_the_view_and_puts_it_in_another_view(x, i):
    x = x.clone()
    row = x[:, 0][i]
    row += 1
    x[:, 1][i] = row
    return x


def edits_the_view_and_puts_part_of_it_back(x, i):
    x = x.clone()
    row = x[i]
    row += 1
    x[i] = row[0]
    return x


def keeps_the_view_that_it_put_back(x, i):
    x = x.clone()
    row = x[i]
    other = x[i]
    row += 1
    x[i] = row
    return other


def edits_the_base_of_a_second_gather(x, i):
    x = x.clone()
    row = x[i][i]
    x.mul_(2)
    return row


def edits_a_second_gather(x, i):
    x = x.clone()
    x[i][i] += 1
    return x


@pytest.mark.parametrize(
    "f",
    [
        edits_the_view,
        edits_the_base,
        swaps,
        edits_the_view_after_putting_it_back,
        edits_the_view_and_puts_it_elsewhere,
        edits_the_view_and_puts_it_in_another_view,
        edits_the_view_and_puts_part_of_it_back,
        keeps_the_view_that_it_put_back,
        edits_the_base_of_a_second_gather,
        edits_a_second_gather,
    ],
)
def test_x_at_a_label_is_a_view_as_in_a_loop(f):
    check_gradients(f, cubes(), LABELS, loops=True)


@pytest.mark.filterwarnings("ignore:batchrules.vmap ran")
@pytest.mark.parametrize(
    "index",
    [
        lambda i: (i, slice(None), torch.tensor([0, 1])),
        lambda i: (i, slice(None), [0, 1]),
        lambda i: (torch.tensor([0, 1]), i),
        lambda i: (slice(None), i, torch.tensor([True, False, True])),
        lambda i: (i, True),
        lambda i: i.short(),
    ],
)
@pytest.mark.parametrize("transform", [lambda f: f, torch.func.jacrev])
def test_a_label_among_other_indices_counts_as_an_integer(index, transform):
    f, xs = transform(lambda x, i: x[index(i)]), cubes()
    assert_same(batchrules.vmap(f)(xs, LABELS), looped(f)(xs, LABELS))


@pytest.mark.parametrize("transform", [lambda f: f, grad])
def test_a_label_out_of_range_raises(transform):
    with pytest.raises(IndexError):
        batchrules.vmap(transform(lambda x, i: x[i]))(torch.randn(6, 2), LABELS)


def test_a_python_list_indexed_by_a_label_splits():
    f = lambda x, i: [torch.sin, torch.exp][i](x)
    check_gradients(f, cubes(), torch.arange(6) % 2, splits=1)


def zeroed(x, i):
    x = x.clone()
    x[:, i] = 0
    return x.sum()


@pytest.mark.parametrize("func", [lambda x, i: x[..., i].sum(), zeroed])
@pytest.mark.parametrize("transform", [lambda f: f, grad])
def test_a_bad_label_on_a_device_raises_as_in_the_loop_and_is_no_assert(func, transform):
    xs, mapped = torch.randn(3, 2, 4), batchrules.vmap(transform(func))
    good, bad = torch.tensor([0, -4, 3]), torch.tensor([0, 4, 1])
    with batchrules.audit(strict=True):
        assert_same(mapped(*to_simulated((xs, good))).cpu(), looped(transform(func))(xs, good))
    with pytest.raises(IndexError, match="out of"):
        mapped(*to_simulated((xs, bad)))
