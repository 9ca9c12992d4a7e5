"""A tensor that is kept outside any module becomes a constant, or using it is an error."""

import copy
import functools

import numpy as np
import pytest
import torch
from loop_checks import branch, signed, unbatchable
from torch import nn
from torch.testing import assert_close

import batchrules
from batchrules import clipped_grad, per_sample_grad

pytestmark = pytest.mark.filterwarnings("ignore:.*one at a time")

ENTRIES = {
    "vmap": lambda f, w, xs: batchrules.vmap(f, (None, 0))(w, xs),
    "per_sample_grad": lambda f, w, xs: per_sample_grad(f)(w, xs),
    "clipped_grad": lambda f, w, xs: clipped_grad(f, torch.inf)(w, xs).grads,
}
entries = pytest.mark.parametrize("entry", ENTRIES)


@entries
@pytest.mark.parametrize("make", [torch.zeros, lambda n: torch.arange(n) * 1.0])
def test_a_constant_that_is_cached_stays_an_ordinary_tensor(entry, make):
    @functools.cache
    def table(n):
        result = make(n).double()
        result[1:] = 2
        return result

    def f(w, x, table=table):
        out = torch.zeros(3).double()  # Each example gets its own. The same op makes the table.
        out[1:] = x[1:]
        return (branch(out) * w * table(3)).sum()

    w = signed(3)[0]
    for xs in (signed(3), signed(3)[:5]):
        want = ENTRIES[entry](functools.partial(f, table=table.__wrapped__), w, xs)
        assert_close(ENTRIES[entry](f, w, xs), want)
    assert copy.deepcopy(table(3)).tolist() == [0, 2, 2]


@entries
@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x * 2], ids=["argument", "result"])
@pytest.mark.parametrize("size", [1, 6])
def test_an_examples_tensor_that_the_next_would_read_is_an_error(entry, keep, size):
    state = {"last": 0}

    def f(w, x):
        loss = (w * (x - state["last"])).sum()
        state["last"] = keep(x)
        return loss

    for _ in range(2):
        with pytest.raises(
            RuntimeError, match=r"test_leftovers.py:\d+ uses a tensor that has escaped"
        ):
            ENTRIES[entry](f, signed(3)[0], signed(3)[:size])


def test_clipped_grad_lets_no_looped_example_read_another():
    state = {"last": 0}

    def f(w, x):
        state["last"] = unbatchable(x) + state["last"]
        return (w * state["last"]).sum()

    with pytest.raises(RuntimeError, match="escaped"):
        clipped_grad(f, 1)(signed(3)[0], signed(3))


@entries
def test_a_hook_may_log_activations(entry):
    layer, log = nn.Tanh(), []
    f, w, xs = lambda w, x: layer(w * x).sum(), signed(3)[0], signed(3)
    want = ENTRIES[entry](f, w, xs)
    layer.register_forward_hook(lambda module, args, out: log.append(out))
    with batchrules.audit(strict=True):
        assert_close(ENTRIES[entry](f, w, xs), want)
    with pytest.raises(RuntimeError, match="escaped"):
        log[0] + 1


def test_a_cache_that_has_lost_its_graph_is_an_error():
    cache = {}

    def f(w, x):
        if not cache:
            cache["w"] = w.exp()
        return (cache["w"] * x).sum()

    for _ in range(2):
        with pytest.raises(RuntimeError, match="escaped"):
            per_sample_grad(f)(signed(3)[0], signed(3))


def test_a_tensor_that_is_kept_is_not_fresh():
    cache, xs = {}, signed(3)

    def f(x, step):
        if not cache:
            cache["total"] = torch.zeros(3).double()
        return x + cache["total"].add_(step(x))

    assert_close(batchrules.vmap(f)(xs, step=lambda x: x), xs + xs.cumsum(0))
    cache.clear()
    with pytest.raises(RuntimeError, match="escaped"):
        batchrules.vmap(lambda x: f(x, lambda x: 1))(xs)


@pytest.mark.parametrize("size", [1, 6])
def test_clipped_grad_tells_an_examples_own_array_from_a_shared_one(size):
    w, xs, shared = signed(3)[0], signed(3)[:size], np.zeros(3)
    loss = lambda make: lambda w, x: (torch.from_numpy(make()).add_(x) * w).sum()
    assert_close(clipped_grad(loss(lambda: np.zeros(3)), torch.inf)(w, xs).grads, xs.sum(0))
    with pytest.raises(RuntimeError, match="an example changes a tensor of shape"):
        clipped_grad(loss(lambda: shared), 1)(w, xs)
    assert not shared.any()
