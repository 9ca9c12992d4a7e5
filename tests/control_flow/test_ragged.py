import pytest
import torch
import torch.nn.functional as F
from loop_checks import assert_same, check, check_gradients, looped
from torch.func import grad, hessian, jacfwd, jacrev

import batchrules
from batchrules._control_flow import ragged

# Two examples have each of the counts 0, 2 and 3. Only one selects place 0, which pads.
MASKS = torch.tensor(
    [[0, 1, 1, 0], [0, 0, 0, 0], [0, 1, 1, 1], [0, 1, 0, 1], [1, 1, 0, 1], [0, 0, 0, 0]]
).bool()
ONE_CALL = {"calls": 1, "splits": 0}


def poisoned(*shape):
    """Returns values in (0.1, 0.9) where MASKS selects, and NaN or infinity elsewhere."""
    values = torch.rand(6, 4, *shape, dtype=torch.double) * 0.8 + 0.1
    poison = torch.tensor([torch.nan, torch.inf, -torch.inf] * 2, dtype=torch.double)
    ones = [1] * len(shape)
    return values.where(MASKS.view(6, 4, *ones), poison.view(6, 1, *ones))


UNARY = """
    abs cos erf exp expm1 gelu isfinite isinf isnan log log1p log2 log10 logical_not logsigmoid neg
    reciprocal relu rsqrt sigmoid sign silu sin softplus sqrt square tanh
""".split()  # noqa: SIM905
BINARY = """
    add clamp clamp_max clamp_min clip div eq ge gt le logical_and logical_or lt maximum minimum mul
    ne pow sub
""".split()  # noqa: SIM905


def spellings(name):
    return [getattr(owner, name) for owner in (torch.Tensor, torch, F) if hasattr(owner, name)]


def test_each_pointwise_function_has_a_case():
    assert {name for name in ragged._POINTWISE.split() if name[0] != "_"} == {*UNARY, *BINARY}


@pytest.mark.parametrize("name", UNARY)
def test_a_unary_function_stays_in_one_batch(name):
    def f(x, mask):
        return sum((op(x[mask]) * x[mask]).sum() for op in spellings(name))

    check_gradients(f, poisoned(), MASKS, **ONE_CALL)


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.parametrize("shape", [None, (), (3,), (1, 3)], ids=str)
def test_a_binary_function_stays_in_one_batch(name, shape):
    def f(x, y, mask):
        x, y = x[mask], y[mask] if shape is None else y
        return sum(((op(x, y) * 2 + op(y, x)) * x).sum(0) for op in spellings(name))

    y = poisoned(3) if shape is None else torch.rand(6, *shape, dtype=torch.double) + 0.1
    check_gradients(f, poisoned(3), y, MASKS, argnums=(0, 1), **ONE_CALL)


STAY_BATCHED = {
    "operators": lambda r, w: (1 - r + 2 / r + 2**r + r**2 - (-r) * 3 / 2 + abs(r)).sum(),
    "logic": lambda r, w: (r * ((r > 0.3) & ~(r == 0.5) | (r < 0.2))).sum(),
    "keywords": lambda r, w: torch.add(r.clamp(min=w[0]), other=w[1], alpha=2).sum(),
    "infinite in the padding": lambda r, w: ((1 - r).log() * w[0] / (r - 1)).sum(),
    "mean": lambda r, w: (r * w[0]).mean(),
    "mean of rows": lambda r, w: torch.mean(r * w[0], 0),
    "mean of columns": lambda r, w: (r * w[0]).mean(-1, keepdim=True).log().sum(dim=-2),
    "sum that keeps the dim": lambda r, w: (r * w[0]).sum(0, True) + r.sum(1).exp().sum(),
    "conversions": lambda r, w: (r.clone().contiguous().cpu().to(w).double() * r.detach()).sum(),
    "linear": lambda r, w: F.linear(r, w, w[:, 0]).tanh().sum(0),
    "attributes": lambda r, w: r.sum() * r.dim() * r.ndim * w.to(r.device, r.dtype),
}


@pytest.mark.parametrize("name", STAY_BATCHED)
def test_values_and_gradients_ignore_what_is_not_selected(name):
    f = lambda x, w, mask: STAY_BATCHED[name](x[mask], w) + w.sum()
    w = torch.rand(2, 3, dtype=torch.double) / 2
    check_gradients(f, poisoned(3), w, MASKS, in_dims=(0, None, 0), argnums=(0, 1), **ONE_CALL)


@pytest.mark.parametrize("transform", [jacrev, jacfwd, hessian, lambda f: jacrev(jacrev(f))])
def test_other_derivatives_ignore_what_is_not_selected(transform):
    f = lambda x, mask: (x[mask].log() * x[mask].sum()).sum()
    check(transform(f), poisoned(), MASKS, **ONE_CALL)


@pytest.mark.parametrize("name", ragged._CONVERSIONS.split()[:-1])
def test_a_conversion_gives_the_loops_dtype(name):
    f = lambda x, mask: getattr(x[mask], name)().sum()
    check(f, (poisoned() * 8).round(), MASKS, **ONE_CALL)


DTYPES = [torch.bool, torch.uint8, torch.long, torch.bfloat16, torch.float, torch.double]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", [torch.mul, torch.div, torch.lt, torch.logical_and])
def test_types_are_promoted_as_in_a_loop(op, dtype):
    numbers = [torch.tensor(256), torch.tensor(0.5), torch.tensor(2.0).double(), torch.ones(1)]
    f = lambda x, mask: [op(x[mask], other).sum() for other in numbers]
    check(f, torch.randint(4, (6, 4)).to(dtype), MASKS, **ONE_CALL)


def test_a_half_precision_mean_does_not_overflow():
    check(lambda x, mask: x[mask].mean(), torch.full((6, 4), 6e4).half(), MASKS, **ONE_CALL)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("name", ragged._POINTWISE_LOSSES.split())
def test_a_pointwise_loss_stays_in_one_batch(name, reduction):
    f = lambda x, y, mask: getattr(F, name)(x[mask], y[mask], reduction=reduction).sum()
    check_gradients(f, poisoned(2), poisoned(2), MASKS, argnums=(0, 1), **ONE_CALL)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (F.nll_loss, {}),
        (F.cross_entropy, {"ignore_index": 1}),
        (F.cross_entropy, {"label_smoothing": 0.1, "weight": torch.tensor([1, 2, 3.0]).double()}),
    ],
)
def test_a_class_loss_stays_in_one_batch(loss, options, reduction):
    f = lambda x, y, mask: loss(x[mask], y[mask], reduction=reduction, **options).sum()
    labels = torch.randint(3, (6, 4)).where(MASKS, 99)
    check_gradients(f, poisoned(3), labels, MASKS, **ONE_CALL)


@pytest.mark.parametrize("loss", [F.ctc_loss, batchrules.ctc_loss])
def test_ctc_targets_stay_in_one_batch(loss):
    def f(logits, labels):
        mask, frames = labels >= 0, torch.tensor([7, 6])
        return loss(logits.log_softmax(2), labels.masked_select(mask), frames, mask.sum(1))

    labels = torch.randint(1, 5, (6, 2, 4)).where(torch.stack([MASKS, MASKS.flip(0)], 1), -100)
    check_gradients(f, torch.randn(6, 7, 2, 5, dtype=torch.double), labels, **ONE_CALL)


@pytest.mark.parametrize(
    "select",
    [
        lambda x, mask: x.masked_select(mask[:, None]),
        lambda x, mask: x[mask[:, None].expand(4, 3)],
        lambda x, mask: x.T.masked_select(mask),
    ],
)
def test_a_mask_may_broadcast_or_have_several_dims(select):
    check_gradients(lambda x, mask: select(x, mask).mean(), poisoned(3), MASKS, **ONE_CALL)


def test_a_shared_tensor_may_be_selected_from():
    w = torch.rand(4, 3, dtype=torch.double)
    check_gradients(lambda w, mask: w[mask].exp().sum(), w, MASKS, in_dims=(None, 0), **ONE_CALL)


def test_a_tensor_may_be_edited_after_a_selection_from_it():
    def f(x, mask):
        x = x * 2
        selected = x[mask]
        x.mul_(3)
        return selected.square().sum() + x[mask].sum()

    check_gradients(f, poisoned(3), MASKS, **ONE_CALL)


def assigned(r, x, mask):
    out = torch.zeros(4, 3, dtype=x.dtype)
    out[mask] = r * 2
    return out


SPLIT = {
    "len": lambda r, x, mask: r.sum() * len(r),
    "shape": lambda r, x, mask: r.sum() * r.shape[0] * r.numel(),
    "cumsum": lambda r, x, mask: r.cumsum(0).sum(),
    "cat": lambda r, x, mask: torch.cat([r, r * r]).logsumexp(0).exp(),
    "in place": lambda r, x, mask: (r.mul_(2), r.sum())[1],
    "inplace=True": lambda r, x, mask: (F.relu(r := r - 0.5, inplace=True), r.sum())[1],
    "iteration": lambda r, x, mask: sum(r, r.sum(0)),
    "broadcast to more dims": lambda r, x, mask: (r * torch.ones(2, 1, 3)).sum(),
    "another count": lambda r, x, mask: (r + torch.ones(4, 3)[: mask.sum()]).sum(),
    "assignment": assigned,
    "inner grad": lambda r, x, mask: grad(lambda r: r.sin().sum())(r).sum(),
    "inner vmap": lambda r, x, mask: torch.vmap(lambda r: r.sum(), 1)(r),
}


@pytest.mark.parametrize("name", SPLIT)
def test_any_other_use_splits_by_the_count(name):
    f = lambda x, mask: SPLIT[name](x[mask], x, mask)
    check_gradients(f, poisoned(3), MASKS, splits=1)


def test_operands_of_unequal_counts_raise_the_loops_error():
    with pytest.raises(RuntimeError, match="must match the size"):
        batchrules.vmap(lambda x, a, b: (x[a] + x[b]).sum())(poisoned(), MASKS, MASKS.roll(1, 0))


def test_returning_unequal_counts_is_an_error():
    with pytest.raises(RuntimeError, match="same shape"):
        batchrules.vmap(lambda x, mask: x[mask])(poisoned(), MASKS)


class Reverse(torch.autograd.Function):
    """Multiplies, and reverses the gradient of its first argument."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x, scale: x * scale)
    setup_context = staticmethod(lambda ctx, inputs, _: ctx.save_for_backward(inputs[1]))
    backward = staticmethod(lambda ctx, g: (-g * ctx.saved_tensors[0], None))


class Total(Reverse):
    forward = staticmethod(lambda x, scale: (x * scale).sum())

    @staticmethod
    def setup_context(ctx, inputs, _):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, g):
        x, scale = ctx.saved_tensors
        return -torch.ones_like(x) * g * scale, None


class Identity(Reverse):
    forward = staticmethod(lambda x, scale: x)
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda ctx, g: (-g, None))


@pytest.mark.parametrize("function", [Reverse, Total, Identity])
@pytest.mark.parametrize("dim", [0, None])
def test_a_custom_function_keeps_its_backward(function, dim):
    f = lambda x, scale, mask: function.apply(x[mask], scale).sum() + x[mask].square().sum()
    scale = torch.rand((6,) if dim == 0 else (), dtype=torch.double)
    check_gradients(f, poisoned(), scale, MASKS, in_dims=(0, dim, 0), splits=1)


class MaskedTotal(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x, mask: x[mask].sum())
    setup_context = staticmethod(lambda ctx, inputs, _: ctx.save_for_backward(inputs[1]))
    backward = staticmethod(lambda ctx, g: (3 * g * ctx.saved_tensors[0], None))


def test_a_custom_function_may_select():
    check_gradients(MaskedTotal.apply, poisoned(), MASKS)


def test_a_selection_made_under_no_grad_has_no_gradient():
    def f(x, mask):
        with torch.no_grad():
            constant = x[mask]
        return (constant * x[mask]).sum()

    check_gradients(f, poisoned(), MASKS, **ONE_CALL)


def test_an_inner_grad_may_close_over_a_selection():
    def f(x, mask):
        r = x[mask]
        return grad(lambda w: (r * w).sin().sum())(torch.ones((), dtype=x.dtype))

    check_gradients(f, poisoned(), MASKS)


def test_counts_may_differ_at_two_levels():
    xs, masks = torch.rand(2, 6, 4), torch.stack([MASKS, ~MASKS])
    f = lambda x, mask: x[mask].exp().sum()
    with batchrules.audit(strict=True) as report:
        actual = batchrules.vmap(batchrules.vmap(f))(xs, masks)
    assert_same(actual, looped(looped(f))(xs, masks))
    assert not report.splits
