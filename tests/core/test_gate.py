"""Which calls reach a Python rule, as csrc/core/gate.cpp decides."""

import copy
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loop_checks import looped
from torch.func import grad, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import batchrules
from batchrules._core import chains, plumbing, python_kernels, registry

aten = torch.ops.aten
log_ndtr = torch.special.log_ndtr


@pytest.fixture
def in_python(monkeypatch):
    """Lists the ops whose Python rules have run."""
    met, defaults = [], python_kernels._defaults
    monkeypatch.setattr(python_kernels, "_defaults", lambda op: (met.append(op), defaults(op))[1])
    return met


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64)


def own(high, *shape):
    return torch.randint(high, (3, *shape))


def attend(x, mask=None):
    return F.scaled_dot_product_attention(x, x, x, mask)


SPARED = {
    "fused attention": lambda: (attend, rand(3, 1, 2, 4, 4)),
    "masked attention": lambda: (lambda x: attend(x, torch.eye(4) > 0), rand(3, 1, 2, 4, 4)),
    "unfused attention": lambda: (lambda x: attend(x, torch.eye(4) > 0), rand(3, 4, 4)),
    "own tables": lambda: (F.embedding, own(5, 2), rand(3, 5, 4)),
    "shared table": lambda: (vmap(partial(F.embedding, weight=rand(5, 4))), own(5, 2, 2)),
    "table's gradient": lambda: (
        partial(grad(lambda table, i: F.embedding(i, table).sin().sum()), rand(5, 4)),
        own(5, 2, 3).int(),
    ),
    "smoothing": lambda: (
        lambda x, labels: F.cross_entropy(x, labels, label_smoothing=0.1),
        rand(3, 2, 5),
        own(5, 2),
    ),
    "global pooling": lambda: (lambda x: F.adaptive_avg_pool2d(x, 1), rand(3, 1, 2, 4, 4)),
    "norm": lambda: (grad(lambda x: F.layer_norm(x, (4,)).sin().sum()), rand(3, 2, 4)),
}


@pytest.mark.parametrize("name", SPARED)
def test_a_small_call_of_a_common_op_gives_the_loops_result_without_python(name, in_python):
    fn, *args = SPARED[name]()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        actual = vmap(fn)(*args)
    with batchrules.audit(strict=True):
        vmap(fn)(*args)
    assert in_python == []
    assert_close(actual, looped(fn)(*args))


def test_the_examples_of_nested_vmaps_count_together_towards_min_elements(in_python):
    xs, pool = rand(16, 16, 8, 8, 8), partial(F.max_pool2d, kernel_size=2)
    vmap(vmap(pool))(xs[:15])
    assert in_python == []
    assert_close(vmap(vmap(pool))(xs).flatten(0, 1), pool(xs.flatten(0, 1)))
    assert aten.max_pool2d_with_indices.default in in_python


def test_each_result_keeps_the_layout_that_it_has_in_the_loop():
    xs = rand(3, 2, 4, 5)
    fn = lambda x: log_ndtr(x.permute(1, 2, 0)).permute(2, 0, 1).view(-1)
    assert_close(vmap(fn)(xs), looped(fn)(xs))


@pytest.mark.parametrize("fn", [lambda x: x.clone().cumprod_(0), lambda x: x.quantile(0.3)])
def test_plain_autograd_differentiates_a_small_call(fn):
    xs = rand(3, 4).requires_grad_()
    gradient = lambda vmap: torch.autograd.grad(vmap(fn)(xs).sum(), xs)
    assert_close(gradient(vmap), gradient(looped))


def test_a_backward_op_that_has_no_derivative_is_differentiable_in_a_small_call():
    table, bags = rand(5, 2).requires_grad_(), own(5, 2, 2)
    loss = lambda table, bags: F.embedding_bag(bags, table, mode="sum").square().sum()
    reference = lambda table, bags: table[bags].sum(1).square().sum()
    penalty = lambda loss: vmap(grad(loss), (None, 0))(table, bags).square().sum()
    assert_close(*(torch.autograd.grad(penalty(each), table) for each in (loss, reference)))


def by_formula(v):
    return v * v[:, :1] / v.norm(dim=1, keepdim=True)


BLOCK = torch.nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True).double()
FROZEN = copy.deepcopy(BLOCK).eval().requires_grad_(False)  # takes torch's fast path


@pytest.mark.parametrize(
    ("fn", "reference", "shape"),
    [
        (lambda v: torch._weight_norm(v, v[:, :1].clone()), by_formula, (2, 3)),
        (attend, lambda x: (x @ x.mT / 2).softmax(-1) @ x, (1, 2, 3, 4)),
        (FROZEN, BLOCK, (1, 3, 4)),
        (lambda x: FROZEN.self_attn(x, x, x)[0], lambda x: BLOCK.self_attn(x, x, x)[0], (1, 3, 4)),
    ],
)
def test_plain_autograd_has_the_rules_second_derivative_in_a_small_call(fn, reference, shape):
    xs = rand(2, *shape).requires_grad_()

    def penalty_gradient(mapped):
        (slopes,) = torch.autograd.grad(mapped(xs).sin().sum(), xs, create_graph=True)
        return torch.autograd.grad(slopes.square().sum(), xs)

    with sdpa_kernel(SDPBackend.MATH):
        expected = penalty_gradient(looped(reference))
    assert_close(penalty_gradient(vmap(fn)), expected)


def test_a_small_call_does_not_resize_an_example_over_the_next():
    xs, factors = torch.zeros(3, 1, 2), torch.ones(3, 1, 2, 2)
    with pytest.raises(RuntimeError, match="cannot add a product"):
        vmap(torch.Tensor.addbmm_)(xs, factors, factors)
    assert not xs.any()


def test_one_hot_of_an_empty_batch_needs_no_number_of_classes():
    assert len(vmap(F.one_hot)(torch.zeros(0, 2).long())) == 0


def test_one_hot_of_strided_labels_is_contiguous():
    labels = own(5, 2, 4)
    fn = lambda labels: F.one_hot(labels.T, 5).view(-1)
    assert_close(vmap(fn, 1)(labels), looped(fn, 1)(labels))


def test_small_group_norm_backward_takes_batched_statistics_of_a_shared_input():
    x, stats, gain = rand(3, 2, 4), rand(2, 3, 1), rand(2)
    fn = lambda s: aten.native_group_norm_backward(x, x, s, s, gain, 3, 2, 4, 1, [True] * 3)
    assert_close(vmap(fn)(stats), looped(fn)(stats))


def test_nothing_loops_off_the_cpu(in_python):
    assert vmap(log_ndtr)(torch.empty(2, 3, device="meta")).is_meta
    assert in_python == [aten.special_log_ndtr.default]


def test_an_error_names_the_example():
    with pytest.raises(IndexError, match="of example 1 is 7"):
        vmap(torch.take)(rand(2, 3), torch.tensor([[0], [7]]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_autocast_does_not_cast_the_results_of_a_small_call(dtype):
    xs, value = torch.rand(2, 3).to(dtype), torch.ones((), dtype=dtype)
    fn = lambda x: x.masked_fill(x > 0.5, value)
    with torch.autocast("cpu"):
        actual = vmap(fn)(xs)
    assert_close(actual, fn(xs))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("step", [1, 2])
def test_a_small_batch_norm_updates_statistics_in_any_layout(dim, step):
    xs = rand(3, 4, 3)
    means, variances = torch.zeros(2, 3, 3 * step).double()[..., ::step]
    vmap(lambda *args: F.batch_norm(*args, training=True), (0, dim, dim))(xs, means, variances)
    assert_close(means.movedim(dim, 0), 0.1 * xs.mean(1))
    assert_close(variances.movedim(dim, 0), 0.1 * xs.var(1))


def test_a_bad_index_in_a_later_example_changes_nothing():
    xs = torch.zeros(2, 3)
    with pytest.raises(IndexError, match="of example 1 is 7"):
        vmap(lambda x, i: x.put_(i, torch.ones(1)))(xs, torch.tensor([[0], [7]]))
    assert not xs.any()


def test_bad_offsets_never_reach_torchs_kernel():
    offsets, table = torch.tensor([[0, 1, 2], [0, 3, 1]]), rand(4, 2)
    with pytest.raises(RuntimeError, match="offsets"):
        vmap(lambda o: F.embedding_bag(torch.arange(4), table, o))(offsets)


@pytest.mark.parametrize("nested", [False, True])
def test_examples_cannot_write_to_a_tensor_that_they_share(nested):
    shared = torch.zeros(2, 3)
    write = lambda x, y: x.addcmul_(y, y)
    with pytest.raises(RuntimeError, match="in-place"):
        vmap(vmap(write) if nested else write, (None, 0))(shared, torch.ones(2, 2, 3))
    assert not shared.any()


def test_results_of_different_lengths_split_the_batch():
    xs = torch.tensor([[0, 1], [0, 3], [1, 1], [3, 3]])
    fn = lambda x: x.bincount().square().sum()
    with batchrules.audit(strict=True):
        assert_close(batchrules.vmap(fn)(xs), looped(fn)(xs))


def test_an_intercept_skips_a_call_that_no_transform_touches(in_python):
    shared = rand(4)
    assert_close(vmap(lambda x: x + torch.vander(shared))(torch.zeros(2))[1], torch.vander(shared))
    assert in_python == []


def test_a_random_op_draws_for_each_example_though_they_share_its_arguments():
    shared = -torch.ones(8)
    draws = vmap(lambda _: torch.rrelu(shared, training=True), randomness="different")(rand(2))
    assert not draws[0].equal(draws[1])


def test_a_table_that_names_an_unknown_test_is_refused():
    rule = plumbing.only_if(lambda *args: NotImplemented, stock_fails="misspelt")
    (link,) = chains.python_links(aten.sin.default, rule, "test", __file__)
    with pytest.raises(RuntimeError, match="no test named misspelt"):
        registry.slots.Slot("aten::sin", chains.IN_VMAP, 0, link.gate)


@pytest.mark.parametrize("dims", [(0, 0), (1, 2), (2, 1), (None, 0), (3, None)])
def test_a_small_gradient_of_a_table_takes_batch_dims_anywhere(dims):
    grads = rand(3, 3, 3, 3) if dims[0] is not None else rand(3, 3, 3)
    indices = own(5, 3, 3) if dims[1] is not None else own(5, 3)
    fn = lambda grad, i: aten.embedding_dense_backward(grad, i, 5, -1, False).view(-1)
    assert_close(vmap(fn, dims)(grads, indices), looped(fn, dims)(grads, indices))


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, x: F.soft_margin_loss(w * x, x.sign()),
        lambda w, x: (F.embedding((x[:, 0] > 0).long(), w) * x).sum(),
        lambda w, x: (
            F.conv2d(x.repeat(2, 1).view(1, 2, 16, 8), w[:6, :3].reshape(1, 2, 3, 3)).sin().sum()
        ),
    ],
    ids=["no threshold", "a rule in C++", "min_elements"],
)
def test_in_half_precision_the_number_of_examples_does_not_choose_the_route(loss):
    w, xs = torch.randn(16, 8).bfloat16(), torch.randn(300, 16, 8).bfloat16()
    each = vmap(grad(loss), (None, 0))
    assert each(w, xs[:3]).equal(each(w, xs)[:3])
