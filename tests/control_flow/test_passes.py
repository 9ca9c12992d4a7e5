import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from loop_checks import (
    assert_same,
    branch,
    check,
    check_gradients,
    looped,
    signed,
    thread_state,
    unbatchable,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import batchrules

FRESH = {
    "zeros": lambda: torch.zeros(2, 3, dtype=torch.double),
    "full": lambda: torch.full((2, 3), 2.0, dtype=torch.double),
    "empty": lambda: torch.empty(2, 3, dtype=torch.double).fill_(1),
    "tensor": lambda: torch.tensor([[1, 2, 3], [4, 5, 6.0]], dtype=torch.double),
    "copy of an array": lambda: torch.tensor(np.ones((2, 3))),
    "transposed": lambda: torch.arange(6.0).double().view(3, 2).T,
    "computed": lambda: torch.eye(3, dtype=torch.double)[:2] * 2,
}
WRITES = {
    "setitem": lambda out, x: out.__setitem__(1, x),
    "add_": lambda out, x: out.add_(x),
    "view": lambda out, x: out.T[1:, 0].copy_(x[:2]),
    "index_add_": lambda out, x: out.index_add_(0, torch.tensor([1]), x[None]),
    "scatter_": lambda out, x: out.scatter_(1, x.argmax().view(1, 1), x[None, :1]),
    "mask": lambda out, x: (out.add_(x), out.__setitem__(out > 0.5, 0)),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("fresh", FRESH)
def test_examples_may_write_into_a_fresh_tensor(fresh, write):
    def f(x):
        out = FRESH[fresh]()
        earlier_view = out[0]
        WRITES[write](out, x)
        return out + earlier_view

    check_gradients(f, signed(3), calls=2)


def test_a_gradient_reaches_what_a_fresh_tensor_was_made_from():
    def f(w, x):
        out = w * 2
        out[1:] += x
        return out

    check_gradients(f, signed(4)[0], signed(3), in_dims=(None, 0), argnums=(0, 1), calls=2)


def test_fresh_tensors_may_differ_between_groups():
    def f(x):
        out = torch.zeros(3 if x[0] > 0 else 5, dtype=x.dtype)
        out[:3] = x
        return out.cumsum(0).sum()

    check_gradients(f, signed(3), splits=1)


def test_a_fresh_tensor_that_no_example_writes_to_stays_shared():
    check(lambda x: x * torch.zeros(3).add_(2).numpy().sum(), signed(3), calls=1)


def test_out_may_be_a_fresh_tensor():
    xs = signed(3)
    f = lambda x: torch.add(x, 1, out=torch.empty(3, dtype=x.dtype))
    with batchrules.audit():
        assert_same(batchrules.vmap(f)(xs), xs + 1)


@pytest.mark.parametrize(
    "edit",
    [
        lambda shared, x: shared.add_(x),
        lambda shared, x: shared.add_(1),
        lambda shared, x: shared[1:].data.mul_(2),
        lambda shared, x: torch.add(shared, 1, out=shared),
        lambda shared, x: torch._foreach_add_([shared], 1),
    ],
)
def test_a_shared_tensor_is_edited_once_for_each_example(edit):
    f = lambda shared, x: (edit(shared, x), branch(x) * shared)[1]
    check(f, signed(3)[0], signed(3), in_dims=(None, 0), loops=True)


@pytest.mark.parametrize("wrap", [torch.from_numpy, torch.as_tensor, torch.from_dlpack])
@pytest.mark.parametrize("step", [lambda x: 1, lambda x: x])
def test_a_shared_array_is_edited_once_for_each_example(wrap, step):
    def run(vmap, array):
        return vmap(lambda x: (torch.ones(3) * 2).sum() + wrap(array).add_(step(x)))(xs), array

    xs = signed(3)
    with batchrules.audit():
        assert_same(run(batchrules.vmap, np.zeros(3)), run(looped, np.zeros(3)))


@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.BatchNorm1d(3),
        lambda: nn.BatchNorm1d(3, momentum=None),
        lambda: nn.InstanceNorm1d(3, track_running_stats=True),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    ],
)
def test_running_statistics_end_as_after_a_loop(norm):
    ours, xs = norm().double(), signed(2, 3, 4)
    theirs = copy.deepcopy(ours)
    with batchrules.audit() as report:
        actual = batchrules.vmap(ours)(xs)
    assert_same((actual, ours.state_dict()), (looped(theirs)(xs), theirs.state_dict()))
    assert sum(report.loops.values()) == 6


def test_batch_norm_in_eval_mode_stays_batched():
    check(nn.BatchNorm1d(3).double().eval(), signed(2, 3), calls=1)


def except_exception(x):
    try:
        return branch(x)
    except Exception:
        return x * 0


def bare_except(x):
    try:
        return branch(x)
    except:  # noqa: E722
        return x * 0


def raises_another(x):
    try:
        return branch(x)
    except BaseException as error:
        raise ValueError("something else") from error


def asks_again(x):
    try:
        return branch(x)
    except BaseException:
        return x * x[0].item()


@pytest.mark.parametrize("f", [except_exception, bare_except, raises_another, asks_again])
def test_no_handler_hides_a_split(f):
    check_gradients(f, signed(3), calls=3, splits=1)


def test_no_handler_hides_a_write_into_a_fresh_tensor():
    def f(x):
        try:
            return torch.zeros(3, dtype=x.dtype).add_(x)
        except RuntimeError:
            return x * 0

    check_gradients(f, signed(3), calls=2)


def test_a_split_does_not_leave_gradients_switched_off():
    def f(x):
        square, before = x * x, torch.is_grad_enabled()
        torch.set_grad_enabled(False)
        constant = branch(x)
        torch.set_grad_enabled(before)
        return square * constant

    check_gradients(f, signed(3), calls=3)


def test_cond_stays_batched():
    check(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), signed(3), calls=1)


def test_a_handler_runs_for_just_the_examples_that_raise():
    def f(x):
        try:
            return torch.linalg.cholesky(x.diag())
        except torch.linalg.LinAlgError:
            return -x.diag()

    check_gradients(f, signed(3), loops=True)


@pytest.mark.parametrize("kind", [ValueError, StopIteration, KeyboardInterrupt, SystemExit])
def test_the_users_exception_arrives_as_it_was_raised(kind, recwarn):
    error = kind("mine")

    def f(x):
        if x.sum() < 0:
            raise error
        return x

    with pytest.raises(kind) as caught:
        batchrules.vmap(f)(signed(3))
    assert caught.value is error and error.args == ("mine",)
    assert error.__context__ is None and not hasattr(error, "__notes__") and not recwarn


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("prelude", [lambda x: x, unbatchable])
def test_an_exception_leaves_no_state_behind(kind, prelude):
    def inner(x, label):
        x = torch.func.grad(lambda x: x[label])(prelude(x)) + x * torch.rand(())
        if x.sum() > 0:
            raise kind
        return x

    before, xs = thread_state(), signed(2, 3)
    f = batchrules.vmap(batchrules.vmap(inner, randomness="different"), randomness="different")
    with pytest.raises(kind):
        f(xs, torch.arange(12).view(6, 2) % 3)
    assert thread_state() == before
    with pytest.raises(RuntimeError, match="disagree"):
        torch.vmap(branch)(xs)
    check(branch, xs, calls=3)


def test_threads_split_their_own_batches():
    def run(xs):
        with batchrules.audit(strict=True) as report:
            results = [batchrules.vmap(branch)(xs) for _ in range(20)]
        return results, sum(report.splits.values())

    batches = [signed(50) for _ in range(3)]
    expected = [([looped(branch)(xs)] * 20, 20) for xs in batches]
    with ThreadPoolExecutor(3) as pool:
        assert_same(list(pool.map(run, batches)), expected)


class Triples(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: branch(x))
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda ctx, g: g * 3)


class HasARule(Triples):
    generate_vmap_rule = False
    forward = staticmethod(lambda x: x.sin())
    vmap = staticmethod(lambda info, dims, x: (HasARule.apply(x), dims[0]))


class Writes(Triples):
    forward = staticmethod(lambda x: torch.zeros(3, dtype=x.dtype).add_(x))


@pytest.mark.parametrize(("function", "calls"), [(Triples, 3), (HasARule, 1), (Writes, 2)])
def test_a_custom_function_stays_batched(function, calls):
    check_gradients(function.apply, signed(3), calls=calls)


def test_a_custom_function_stays_batched_while_draws_are_followed():
    f, xs = lambda x: Triples.apply(x + 0 * torch.rand(())), signed(3)
    with batchrules.audit(strict=True):
        assert_same(batchrules.vmap(f, randomness="different")(xs), looped(branch)(xs))


class OldStyle(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, g: g * 3)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: checkpoint(torch.sin, x, use_reentrant=False),
        lambda x: checkpoint(branch, x, use_reentrant=True),
        OldStyle.apply,
        lambda x: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0],
        lambda x: (y := x * 2, y.register_hook(lambda g: g / g.norm()))[0],
    ],
)
def test_what_vmap_cannot_differentiate_runs_in_a_loop(f):
    def gradient(vmap):
        leaf = xs.clone().requires_grad_()
        vmap(f)(leaf).square().sum().backward()
        return leaf.grad

    xs = signed(3)
    with batchrules.audit() as report:
        assert_same(gradient(batchrules.vmap), gradient(looped))
    assert sum(report.loops.values()) == 6
