import pytest
import torch
from loop_checks import assert_same, branch, check, looped, signed, unbatchable

import batchrules

STEPS = [torch.sin, branch, unbatchable, lambda x: x * x.sum().item()]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("chunk_size", [None, 4])
@pytest.mark.parametrize("dim", [0, 1])
def test_an_argument_is_edited_exactly_once(step, chunk_size, dim):
    def f(x):
        x[1:].mul_(2)
        result = step(x).clone()
        x += 1
        return result

    ours = signed(3).movedim(0, dim)
    theirs = ours.clone()
    with batchrules.audit():
        actual = batchrules.vmap(f, dim, chunk_size=chunk_size)(ours)
    assert_same((actual, ours), (looped(f, dim)(theirs), theirs))


def test_edits_of_many_arguments_cost_two_more_calls_and_touch_no_other():
    def f(kept, *edited):
        return kept + sum(x.mul_(2) for x in edited)

    check(f, *(signed(3) for _ in range(9)), calls=3)
    kept = signed(3)
    version = kept._version
    batchrules.vmap(f)(kept, signed(3), signed(3))
    assert kept._version == version


def test_an_edit_costs_one_more_call():
    check(lambda x: branch(x.mul_(2)), signed(3), calls=4)


def test_each_branch_may_edit_another_argument():
    check(lambda x, y: x.add_(y) if x.sum() > 0 else y.mul_(x), signed(3), signed(3), splits=1)


def test_an_argument_may_be_a_place_to_write_results_to():
    check(lambda x, out: out.copy_(branch(x)).sum(), signed(3), signed(3), splits=1)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("inputs_need_grad", [False, True])
def test_a_gradient_passes_through_an_edit(step, inputs_need_grad):
    def run(vmap):
        leaf, w = xs.clone().requires_grad_(inputs_need_grad), xs[0].clone().requires_grad_()
        edited = leaf * 1
        result = vmap(lambda x: step(x.add_(w).clone()))(edited)
        (result.square().sum() + edited.sin().sum()).backward()
        return result, edited, leaf.grad, w.grad

    xs = signed(3)
    with batchrules.audit():
        assert_same(run(batchrules.vmap), run(looped))


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.data, lambda x: x.detach()])
def test_a_parameter_may_be_edited_under_no_grad(step, alias):
    def f(x):
        with torch.no_grad():
            alias(x).clamp_(-0.5, 0.5)
        return step(x.clone())

    def run(vmap):
        leaf = xs.clone().requires_grad_()
        vmap(f)(leaf).square().sum().backward()
        return leaf, leaf.grad

    xs = signed(3)
    with batchrules.audit():
        assert_same(run(batchrules.vmap), run(looped))


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    "views",
    [
        pytest.param(lambda base: (base, base), id="twice"),
        pytest.param(lambda base: (base[1:], base[:-1]), id="shifted"),
        pytest.param(lambda base: (base[0].expand(6, 3), base * 1), id="expanded"),
    ],
)
def test_arguments_that_share_memory_see_each_others_edits(views, requires_grad):
    def run(vmap):
        base = xs.clone().requires_grad_(requires_grad) * 1
        return vmap(lambda x, y: x.add_(1) + y)(*views(base)), base

    xs = signed(3)
    with batchrules.audit():
        assert_same(run(batchrules.vmap), run(looped))


def test_a_keyword_argument_sees_the_edits_of_the_batch():
    def run(vmap):
        base = xs.clone()
        return vmap(lambda x, whole: x.add_(1) + whole.sum(), base), base

    xs = signed(3)
    with batchrules.audit():
        actual = run(lambda f, base: batchrules.vmap(f)(base, whole=base))
    assert_same(actual, run(lambda f, base: looped(f, (0, None))(base, base)))


def test_an_argument_may_be_reshaped_in_place():
    check(lambda x: x.unsqueeze_(0) * 2, signed(3), loops=True)


def test_an_error_in_every_example_edits_only_the_first():
    xs = torch.zeros(4, 2)
    with pytest.raises(IndexError):
        batchrules.vmap(lambda x: x.add_(1)[5])(xs)
    assert xs.sum(1).tolist() == [2, 0, 0, 0]


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_group_keeps_the_layout_of_its_examples(dim):
    xs = signed(3, 4).mT.movedim(0, dim)
    check(lambda x: branch(x.T.view(-1)), xs, in_dims=dim, calls=3)


class Degrees(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.cos:
            return args[0].as_subclass(torch.Tensor).deg2rad().cos()
        if func is torch.Tensor.__matmul__:
            raise AssertionError("our own arithmetic must not reach the subclass")
        return super().__torch_function__(func, types, args, kwargs)


@pytest.mark.filterwarnings("ignore:.*one at a time")
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_subclass_keeps_its_functions(requires_grad):
    xs, w = (signed(3) * 90).requires_grad_(requires_grad), signed(3)[0] * 90
    cosines, angles = xs.deg2rad().cos(), xs.as_subclass(Degrees)
    assert_same(batchrules.vmap(lambda row: torch.cos(row["x"]))({"x": angles}), cosines)
    loss = lambda w, x: (torch.cos(x) * w).sum()
    assert_same(batchrules.per_sample_grad(loss)(w, angles), cosines)
    slopes = -w.deg2rad().sin().deg2rad() * xs.detach()
    got = batchrules.clipped_grad(lambda w, x: loss(x, w), torch.inf)(w.as_subclass(Degrees), xs)
    assert_same((got.grads, got.norms), (slopes.sum(0), slopes.norm(dim=1)))


class Doubled(torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return 2 * result if func is torch.dot else result


class Scaled(torch.nn.Parameter):
    def scaled(self):
        return self * self.scale


@pytest.mark.filterwarnings("ignore:.*one at a time")
def test_a_subclass_of_parameter_keeps_its_functions_methods_and_attributes():
    xs, scaled = signed(3), Scaled(signed(3)[0])
    assert_same(batchrules.per_sample_grad(torch.dot)(Doubled(signed(3)[0]), xs), 2 * xs)
    scaled.scale = 3
    with batchrules.audit(strict=True):
        got = batchrules.clipped_grad(lambda w, x: w.scaled() @ x, torch.inf)(scaled, xs).grads
    assert_same(got, 3 * xs.sum(0))


@pytest.mark.filterwarnings("ignore:.*one at a time")
def test_a_result_keeps_its_subclass():
    xs, angles = signed(3), torch.full((3,), 90.0).double().as_subclass(Degrees)
    assert_same(torch.cos(batchrules.vmap(lambda x: x * angles)(xs)), (xs * 90).deg2rad().cos())


def test_a_subclass_that_another_transform_would_strip_is_an_error():
    each = batchrules.per_sample_grad(lambda w, x: (torch.cos(x) * w).sum())
    with pytest.raises(TypeError, match="would lose its __torch_function__"):
        torch.func.grad(lambda w: each(w, signed(3).as_subclass(Degrees)).sum())(signed(3)[0])


@pytest.mark.filterwarnings("ignore:.*one at a time", "ignore:Sparse .* beta")
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc])
def test_a_batch_of_compressed_matrices_runs_in_the_loop(layout):
    dense, w = signed(3, 3).triu(), signed(3, 2)[0]
    matrices = dense.to_sparse(layout=layout)
    assert_same(batchrules.vmap(lambda a: a @ w)(matrices), dense @ w)
    got = batchrules.clipped_grad(lambda w, a: (a @ w).sum(), torch.inf)(w, matrices).grads
    assert_same(got, dense.sum((0, 1))[:, None].expand(3, 2))
