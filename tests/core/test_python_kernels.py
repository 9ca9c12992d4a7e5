import contextlib
import itertools

import pytest
import torch
from torch.func import grad, vmap
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import batchrules
from batchrules import fallbacks

NUMBERS = itertools.count()


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


@pytest.fixture(params=[contextlib.nullcontext, Passing], ids=["plain", "in a mode"])
def mode(request):
    return request.param


def doubling(calls):
    name, schema = f"stacked::op{next(NUMBERS)}", "(Tensor x) -> Tensor"
    op = torch.library.custom_op(name, lambda x: 2 * x, mutates_args=(), schema=schema)
    op.register_autograd(lambda ctx, g: 2 * g)
    op.register_vmap(lambda info, dims, x: (calls.append("own") or op(x), dims[0]))
    return name, op


def declining(calls, name):
    return lambda *args, **kwargs: calls.append(name) or NotImplemented


def test_rules_that_decline_are_each_met_once(mode):
    calls, x = [], torch.randn(3)
    name, op = doubling(calls)
    with (
        fallbacks.register(name, declining(calls, "earlier")),
        fallbacks.register(name, declining(calls, "later")),
        mode(),
    ):
        assert_close(vmap(op)(x), 2 * x)
    assert calls == ["later", "earlier", "own"]


def test_an_intercept_that_declines_reaches_the_ops_own_derivative(mode):
    name, op = doubling([])
    with fallbacks.register(name, fallbacks.intercept(declining([], "intercept"))), mode():
        assert_close(vmap(op)(torch.ones(2)), torch.full([2], 2.0))
    with mode():
        assert grad(op)(torch.ones(())) == 2


def test_with_the_rules_off_an_op_has_its_own_kernel_again(mode):
    calls = []
    name, op = doubling(calls)
    with fallbacks.register(name, declining(calls, "ours")), batchrules.disabled(), mode():
        vmap(op)(torch.ones(2))
    assert calls == ["own"]
