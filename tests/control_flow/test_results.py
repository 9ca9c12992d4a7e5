from collections import namedtuple

import pytest
import torch
from loop_checks import SIGNS, assert_same, branch, check, check_gradients, looped, signed
from loop_checks import unbatchable as in_a_loop

import batchrules

Pair = namedtuple("Pair", "first second")


def test_a_pytree_keeps_its_types():
    result = batchrules.vmap(lambda x: {"a": Pair(branch(x), [x]), "b": x.max(0)})(signed(3))
    assert type(result["a"]) is Pair and type(result["b"]) is torch.return_types.max


@pytest.mark.parametrize("step", [lambda x: x, in_a_loop])
def test_branches_may_fill_a_dict_in_any_order(step):
    f = lambda x: {"a": x, "b": -x} if x.sum() > 0 else {"b": step(x) * 2, "a": x * 3}
    xs = signed(3)
    with batchrules.audit():
        actual = batchrules.vmap(f)(xs)
    assert_same(actual, {key: looped(lambda x, key=key: f(x)[key])(xs) for key in "ab"})


def test_a_branch_may_return_a_constant():
    check_gradients(lambda x: x * 2 if x.sum() > 0 else torch.ones(3).double(), signed(3), calls=3)


@pytest.mark.parametrize("size", [3, 5000], ids=["small", "large"])
@pytest.mark.parametrize("looping", ["neither", "first", "second", "both"])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_groups_of_different_dtypes_are_promoted_as_by_stack(size, looping, requires_grad):
    def f(x):
        first = bool(x.sum() > 0)
        x = in_a_loop(x) if looping in ("both", "first" if first else "second") else x
        return (x * 9).long() if first else x.float()

    xs = signed(size).requires_grad_(requires_grad)
    with batchrules.audit():
        actual = batchrules.vmap(f)(xs)
    assert_same(actual, looped(f)(xs))
    if requires_grad:
        assert_same(torch.autograd.grad(actual.sum(), xs)[0], (xs < 0).double())


@pytest.mark.parametrize("step", [lambda x: x, in_a_loop])
def test_results_of_unequal_shape_name_two_examples(step):
    with pytest.raises(RuntimeError, match=r"example 0 gives \(2,\) and example 1 gives \(1,\)"):
        batchrules.vmap(lambda x: step(x)[: 1 + (x[0] > 0)])(signed(3))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x: x, lambda x: (x, x)),
        (lambda x: {"a": x}, lambda x: {"b": x}),
        (lambda x: {"a": x}, lambda x: {"a": [x]}),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_results_of_unequal_structure_are_an_error(first, second, sign):
    with pytest.raises(RuntimeError, match="same structure"):
        batchrules.vmap(lambda x: first(x) if x.sum() > 0 else second(x))(signed(3) * sign)


@pytest.mark.parametrize("f", [lambda x: 1.0, lambda x: x[0].item(), lambda x: (x, None)])
def test_a_result_must_be_a_tensor(f):
    with pytest.raises(ValueError, match="only return Tensors"):
        batchrules.vmap(f)(signed(3))


@pytest.mark.parametrize("step", [branch, in_a_loop])
def test_a_shared_result_may_be_anything(step):
    f = lambda x: (step(x), "name", None, torch.tensor(torch.nan))
    with batchrules.audit():
        _, name, none, nan = batchrules.vmap(f, out_dims=(0, None, None, None))(signed(3))
    assert (name, none, nan.shape) == ("name", None, ()) and nan.isnan()


@pytest.mark.parametrize("f", [lambda x: x, lambda x: bool(x > 0), lambda x: torch.tensor(int(x))])
def test_a_shared_result_must_not_differ(f):
    with pytest.raises(ValueError, match="differs between the examples"):
        batchrules.vmap(f, out_dims=None)(SIGNS)


def test_a_result_that_ignores_the_example_has_a_row_for_each():
    check(lambda x: torch.arange(3), signed(2), calls=1)
