import subprocess
import sys

import pytest
import torch
from custom_ops import define

import batchrules
from batchrules.testing import _layouts, assert_vmap_matches_loop
from batchrules.testing._compare import difference, plan, pose
from batchrules.testing._example import Example

X = torch.linspace(-1, 2, 12, dtype=torch.float64).reshape(3, 4)
BINARY = "(Tensor x, Tensor y) -> Tensor"


def centre(x):
    return x - x.mean(0)


def centre_with(rule):
    """The op with a rule on a tensor whose batch dim is first."""
    return define(centre, vmap=lambda _, dims, x: (rule(x.movedim(dims[0], 0)), 0))


def right(x):
    return x - x.mean(1, keepdim=True)


def test_a_right_rule_passes():
    assert_vmap_matches_loop(centre_with(right), X)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        pytest.param(lambda x: x - x.mean((0, 1)), "differs in", id="mixes rows"),
        pytest.param(lambda x: right(x).flip(0), "differs in", id="reorders rows"),
        pytest.param(lambda x: right(x) * (1 + 1e-6), "differs in", id="is imprecise"),
        pytest.param(lambda x: right(x).float(), "is torch.float32", id="changes the dtype"),
        pytest.param(lambda x: right(x).squeeze(0), "batch size 1", id="squeezes the batch"),
        pytest.param(lambda x: right(x.reshape(len(x), 3, -1)), "batch size 0", id="infers a size"),
        pytest.param(lambda x: x.copy_(right(x)), "wrote to an argument", id="mutates"),
        pytest.param(lambda x: right(x) * (x.sum().item() * 0 + 1), " around ", id="cannot nest"),
    ],
)
def test_a_rule_is_rejected_if_it(rule, message):
    with pytest.raises(AssertionError, match=message):
        assert_vmap_matches_loop(centre_with(rule), X)


def test_layouts_are_compared_only_on_request():
    op = centre_with(lambda x: right(x).mT.contiguous().mT)
    assert_vmap_matches_loop(op, X)
    with pytest.raises(AssertionError, match="view can merge dims 0 and 1 of result 0 in the loop"):
        assert_vmap_matches_loop(op, X, views=True)


def test_a_batch_dim_may_stay_inside_the_example_where_it_does_on_stock():
    assert_vmap_matches_loop(torch.sin, X, views=True)


def test_a_rule_that_assumes_the_batch_dim_is_first_is_rejected():
    op = define(centre, vmap=lambda _, dims, x: (right(x), 0))
    with pytest.raises(AssertionError, match=r"in_dims=\(2,\) over args\[0\]"):
        assert_vmap_matches_loop(op, X)


def test_a_rule_that_assumes_every_argument_is_batched_is_rejected():
    def rule(_, dims, x, y):
        return torch.stack([x.movedim(dims[0] or 0, 0), y.movedim(dims[1] or 0, 0)]).sum(0), 0

    with pytest.raises(AssertionError, match=r"in_dims=\(.*None"):
        assert_vmap_matches_loop(define(torch.add, BINARY, rule), X, X)


@pytest.mark.parametrize("index", [torch.tensor([2, 0]), torch.tensor(2), torch.tensor([1, 1])])
def test_a_rule_that_uses_one_examples_indices_for_all_is_rejected(index):
    def rule(_, dims, x, index):
        first = index if dims[1] is None else index.select(dims[1], 0)
        return x.movedim(dims[0], 0)[:, first], 0

    op = define(lambda x, index: x[index].clone(), BINARY, rule)
    with pytest.raises(AssertionError, match=r"differs in .*\n.*in_dims=\(0, 0\)"):
        assert_vmap_matches_loop(op, X, index)


def test_an_op_without_a_rule_is_rejected_by_name():
    op = define(centre)
    with pytest.raises(AssertionError, match=f"looped over {op.name()}"):
        assert_vmap_matches_loop(op, X)


@pytest.mark.parametrize(("formula", "transform"), [("backward", "vmap_vjp"), ("jvp", "vmap_jvp")])
def test_a_bad_rule_that_only_a_derivative_reaches_is_rejected(formula, transform):
    ops = {"backward": centre, "jvp": centre, formula: centre_with(centre)}

    class Centre(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(centre)
        setup_context = staticmethod(lambda *_: None)
        backward = staticmethod(lambda _, grad: ops["backward"](grad))
        jvp = staticmethod(lambda _, tangent: ops["jvp"](tangent))

    with pytest.raises(AssertionError, match=f"^{transform}: "):
        assert_vmap_matches_loop(Centre.apply, X)


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        pytest.param(lambda d, k: {"y": d["x"] * k, "k": k}, ({"x": X}, 2), id="pytrees"),
        pytest.param(torch.Tensor.mul_, (X, X), id="writes to an argument"),
        pytest.param(lambda x, y: x.clone().mul_(y), (X, X), id="writes to its own tensor"),
        pytest.param(torch.linalg.cholesky, (X @ X.T + torch.eye(3),), id="needs definiteness"),
        pytest.param(lambda x: x.view(-1), (X,), id="needs contiguity"),
        pytest.param(torch.bitwise_and, (torch.arange(3), torch.tensor(5)), id="no derivative"),
        pytest.param(torch.log, (X,), id="gives NaN"),
        pytest.param(torch.exp, (X * 1j,), id="complex"),
        pytest.param(lambda x: x @ x.T, (X.bfloat16(),), id="bfloat16"),
    ],
)
def test_a_function_of_batched_ops_passes(fn, args):
    assert_vmap_matches_loop(fn, *args)


def test_it_leaves_the_arguments_the_seed_and_the_switch_alone():
    x, seed = X.clone(), torch.get_rng_state()
    assert_vmap_matches_loop(torch.Tensor.exp_, x)
    assert x.equal(X) and seed.equal(torch.get_rng_state()) and batchrules.is_enabled()


def test_a_function_that_fails_on_the_example_raises_its_own_error():
    with pytest.raises(IndexError):
        assert_vmap_matches_loop(lambda x: x[7], X)


@pytest.mark.parametrize(("fn", "arg"), [(torch.ones, 3), (torch.numel, X)])
def test_nothing_to_check_is_an_error(fn, arg):
    with pytest.raises(ValueError, match="must take a tensor and return a tensor"):
        assert_vmap_matches_loop(fn, arg)


@pytest.mark.parametrize(
    ("rule", "outcome"),
    [(right, "ok"), (lambda x: torch.stack([centre(row) for row in x]), "fallback")],
)
def test_the_harness_counts_a_loop_inside_a_rule_as_a_fallback(rule, outcome):
    problem = pose(Example(centre_with(rule), (X,)), "vmap")
    (trial,) = plan(problem, [_layouts.basic(problem)])
    assert trial.run_and_grow()[0].outcome == outcome


def test_an_in_place_error_counts_if_the_written_tensor_is_batched():
    def rule(op, x, y):
        if y.bdim is None:
            raise RuntimeError("cannot write in place")
        return NotImplemented

    with (
        batchrules.fallbacks.register(torch.ops.aten.mul_.Tensor, rule),
        pytest.raises(AssertionError, match=r"^vmap: .* in place\n.*in_dims=\(0, None\)"),
    ):
        assert_vmap_matches_loop(torch.Tensor.mul_, X, X)


@pytest.mark.parametrize(
    ("actual", "ending"),
    [
        ([X.where(X > 0, torch.nan), X], "; they differ only where vmap gave NaN"),
        ([X[:0], X[:, :0]], "; they differ only in sizes that vmap left at 0"),
        ([X[:0], X[:1]], "; they differ only in sizes"),
        ([X[:0], X[:0].float()], "(3, 4)"),
        ([X.where(X > 0, torch.nan), X + 1], "the loop -1.0"),
    ],
)
def test_a_difference_is_called_narrow_only_if_all_of_it_is(actual, ending):
    assert difference(actual, [X, X]).endswith(ending)


def test_checking_does_not_import_opinfo():
    code = (
        "import sys, torch, batchrules\n"
        "batchrules.testing.assert_vmap_matches_loop(torch.sin, torch.ones(2))\n"
        "assert 'torch.testing._internal.common_utils' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
