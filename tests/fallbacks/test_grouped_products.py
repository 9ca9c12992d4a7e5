import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from layer_checks import loop
from torch.func import functional_call, grad, jacrev, vjp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import batchrules
from batchrules.testing import assert_vmap_matches_loop

FORMS = ["2d x 3d", "3d x 2d", "2d x 2d", "3d x 3d"]
# The first and the last have empty groups. No tail is as long as another.
FULL = torch.tensor([[0, 5, 5, 8], [1, 2, 6, 8], [8, 8, 8, 8]], dtype=torch.int32)
TAILS = torch.tensor([[0, 3, 3, 5], [0, 0, 0, 0], [2, 3, 7, 7]], dtype=torch.int32)
MIXES = [
    pytest.param(form, dims, id=f"{form}-{dims}")
    for form in FORMS
    for dims in itertools.product((0, None), repeat=3)
    if 0 in dims and (form != "3d x 3d" or dims[2] is None)
]


def product(a, b, offs=None):
    return F.grouped_mm(a, b, offs=offs)


def integers(*shape, dtype=torch.float32):
    """The integers are so small that sums of products are exact in any order, even in bfloat16."""
    return torch.randint(-2, 3, shape).to(dtype)


def operands(form, *batch, sizes=(12, 16, 4), dtype=torch.float32):
    """`sizes` are M, K and N, but the dim that the groups divide always has 8."""
    m, k, n = sizes
    a, b = {
        "2d x 3d": ((8, k), (4, k, n)),
        "3d x 2d": ((4, m, k), (k, 8)),
        "2d x 2d": ((m, 8), (8, n)),
        "3d x 3d": ((4, m, k), (4, k, n)),
    }[form]
    return integers(*batch, *a, dtype=dtype), integers(*batch, *b, dtype=dtype)


def arguments(form, dims, offs=FULL, **options):
    batch = (*operands(form, 3, **options), None if form == "3d x 3d" else offs)
    return [x if dim == 0 or x is None else x[0] for x, dim in zip(batch, dims, strict=True)]


def padded(x):
    """Returns `x` with rows that stock accepts, whatever their length."""
    return F.pad(x, (0, 8 - x.shape[-1] % 8))[..., : x.shape[-1]]


def by_columns(x):
    return padded(x.mT.contiguous()).mT


def stock(fn, *args):
    with batchrules.disabled():
        return fn(*args)


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def gradients(fn):
    """Differentiates by both operands, with a cotangent that differs from element to element."""
    return grad(lambda *args: fn(*args).square().sum(), argnums=(0, 1))


@pytest.mark.parametrize("form", FORMS)
def test_every_transform_matches_the_loop(form):
    a, b = (torch.randn(x.shape) for x in operands(form, sizes=(4, 4, 4)))
    if form == "3d x 3d":
        assert_vmap_matches_loop(product, a, b)
    else:
        by_sizes = lambda a, b, sizes: product(a, b, sizes.cumsum(0, dtype=torch.int32))
        assert_vmap_matches_loop(by_sizes, a, b, torch.tensor([3, 0, 1, 4]))


@pytest.mark.slow
@pytest.mark.parametrize(("form", "dims"), MIXES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.usefixtures("no_fallback")
def test_any_size_and_layout_gives_the_loops_result_contiguous(form, dims, dtype):
    for sizes in [(8, 16, 8), (3, 5, 7), (1, 1, 1), (1, 40, 9), (9, 40, 1), (3, 0, 2), (0, 3, 0)]:
        a, b, offs = arguments(form, dims, sizes=sizes, dtype=dtype)
        for left, right in itertools.product((padded, by_columns), repeat=2):
            args = left(a), right(b), offs
            result = vmap(product, dims)(*args)
            assert_equal(result, stock(loop(product, dims), *args))
            assert result.is_contiguous()


@pytest.mark.parametrize(("form", "dims"), MIXES)
@pytest.mark.usefixtures("no_fallback")
def test_the_batch_dim_may_be_last_and_rows_need_no_alignment(form, dims):
    a, b, offs = arguments(form, dims, sizes=(3, 5, 7))
    expected = stock(loop(product, dims), padded(a), padded(b), offs)
    pairs = zip((a, b, offs), dims, strict=True)
    moved = [x.movedim(0, -1).contiguous() if dim == 0 else x for x, dim in pairs]
    last = tuple(-1 if dim == 0 else None for dim in dims)
    assert_equal(vmap(product, last)(*moved), expected)


@pytest.mark.parametrize(("form", "dims"), MIXES)
@pytest.mark.parametrize("sizes", [(12, 16, 4), (40, 32, 4), (4, 32, 40)], ids=str)
@pytest.mark.parametrize("layout", [torch.clone, by_columns])
@pytest.mark.usefixtures("no_fallback")
def test_gradients_match_the_loop_inside_and_outside_vmap(form, dims, sizes, layout):
    a, b, offs = arguments(form, dims, sizes=sizes)
    args = layout(a), layout(b), offs
    assert_equal(
        vmap(gradients(product), dims)(*args), stock(loop(gradients(product), dims), *args)
    )
    assert_equal(
        gradients(vmap(product, dims))(*args), stock(gradients(loop(product, dims)), *args)
    )


@pytest.mark.parametrize(("form", "dims"), MIXES)
@pytest.mark.parametrize("sizes", [(3, 5, 7), (1, 4, 4)], ids=str)
def test_an_outer_backward_pass_takes_a_cotangent_of_any_strides(form, dims, sizes):
    a, b, offs = arguments(form, dims, sizes=sizes)
    a, b = padded(a), padded(b)
    result, backward = vjp(lambda a, b: vmap(product, dims)(a, b, offs), a, b)
    cotangent = padded(integers(*result.shape[1:]))

    def one(a, b, offs):
        return vjp(lambda a, b: product(a, b, offs), a, b)[1](cotangent)

    each = stock(loop(one, dims), a, b, offs)
    expected = tuple(x if dim == 0 else x.sum(0) for x, dim in zip(each, dims, strict=False))
    assert_equal(backward(cotangent.expand_as(result)), expected)


@pytest.mark.parametrize(("form", "inner"), MIXES)
@pytest.mark.usefixtures("no_fallback")
def test_nested_vmaps_may_batch_different_arguments(form, inner):
    offs = None if form == "3d x 3d" else torch.stack([FULL, FULL.roll(1, 0)])
    batch = (*operands(form, 2, 3), offs)
    for outer in (mix.values[1] for mix in MIXES if mix.values[0] == form):
        args = [
            x if x is None else x[slice(None) if i == 0 else 0, slice(None) if j == 0 else 0]
            for x, i, j in zip(batch, outer, inner, strict=True)
        ]
        for fn in (product, gradients(product)):
            expected = stock(loop(loop(fn, inner), outer), *args)
            assert_equal(vmap(vmap(fn, inner), outer)(*args), expected)


@pytest.mark.parametrize(("form", "dims"), MIXES)
@pytest.mark.usefixtures("no_fallback")
def test_per_sample_gradients_can_be_differentiated(form, dims):
    def second(transform):
        def norm(*args):
            each = transform(gradients(product), dims)(*args)
            return sum(x.abs().sum() for x in each)

        return grad(norm, (0, 1))

    args = arguments(form, dims, sizes=(4, 4, 4))
    assert_equal(second(vmap)(*args), stock(second(loop), *args))


@pytest.mark.parametrize(("form", "dims"), MIXES)
@pytest.mark.usefixtures("no_fallback")
def test_the_result_may_be_edited_in_place_before_a_plain_backward_pass(form, dims):
    def run(transform):
        a, b = (x.clone().requires_grad_() for x in args[:2])
        result = transform(lambda *args: product(*args).add_(1), dims)(a, b, args[2])
        return torch.autograd.grad(result.square().sum(), (a, b))

    args = arguments(form, dims)
    assert_equal(run(vmap), stock(run, loop))


@pytest.mark.parametrize(("form", "dims"), MIXES)
@pytest.mark.usefixtures("no_fallback")
def test_each_examples_jacobian_matches_the_loop(form, dims):
    args = arguments(form, dims, sizes=(4, 4, 4))

    def by_rows(a, b, offs):
        return torch.autograd.functional.jacobian(lambda a, b: product(a, b, offs), (a, b))

    assert_equal(vmap(jacrev(product, (0, 1)), dims)(*args), stock(loop(by_rows, dims), *args))


@pytest.mark.parametrize(("form", "dims"), [mix for mix in MIXES if mix.values[0] != "3d x 3d"])
@pytest.mark.parametrize("sizes", [(12, 16, 4), (40, 32, 4), (4, 32, 40)], ids=str)
@pytest.mark.usefixtures("no_fallback")
def test_nan_past_the_last_offset_reaches_no_result_and_no_gradient(form, dims, sizes):
    divided = {"2d x 3d": (0, None, 0), "3d x 2d": (None, 1, 1), "2d x 2d": (1, 0, None)}[form]

    def with_tail(x, dim, offs, value):
        if dim is None:
            return x
        return x.masked_fill((torch.arange(8) >= offs[-1]).unsqueeze(1 - dim), value)

    def poisoned(a, b, offs):
        a, b = with_tail(a, divided[0], offs, math.nan), with_tail(b, divided[1], offs, math.nan)
        result = product(a, b, offs)
        # The product with NaN puts it in the tail of the cotangent.
        result = result * with_tail(torch.ones(result.shape), divided[2], offs, math.nan)
        return with_tail(result, divided[2], offs, 0)

    args = arguments(form, dims, TAILS, sizes=sizes)
    for fn in (poisoned, gradients(poisoned)):
        assert_equal(vmap(fn, dims)(*args), stock(loop(fn, dims), *args))
    expected = stock(gradients(loop(poisoned, dims)), *args)
    assert_equal(gradients(vmap(poisoned, dims))(*args), expected)


@pytest.mark.parametrize(("form", "dims"), MIXES)
@pytest.mark.usefixtures("no_fallback")
def test_an_empty_batch_has_an_empty_result_and_zero_gradients(form, dims):
    args = arguments(form, dims)
    none = [x[:0] if dim == 0 else x for x, dim in zip(args, dims, strict=True)]
    assert_equal(vmap(product, dims)(*none), stock(loop(product, dims), *args)[:0])
    assert_equal(gradients(vmap(product, dims))(*none), tuple(map(torch.zeros_like, none[:2])))


@pytest.mark.parametrize(("form", "dims"), [mix for mix in MIXES if mix.values[0] != "3d x 3d"])
@pytest.mark.parametrize(
    "odd", [[3, 9, 20, 20], [3, 8, 0, 0], [5, 2, 6, 8], [2, -3, 6, 8]], ids=str
)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_offsets_that_overshoot_fall_or_are_negative_give_stocks_result(form, dims, odd):
    args = arguments(form, dims, torch.cat([torch.tensor([odd]).int(), FULL[:2]]))
    assert_equal(vmap(product, dims)(*args), stock(loop(product, dims), *args))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda a, b, offs: product(a, b), "Have to provide offsets"),
        (lambda a, b, offs: product(a, b, offs.long()), "int32"),
        (lambda a, b, offs: product(a, b, offs[:2]), "batch sizes have to match"),
        (lambda a, b, offs: product(a[:, :8], b, offs), "contraction dimension"),
        (lambda a, b, offs: product(a[0], b, offs), "2 or 3d"),
        (lambda a, b, offs: product(a.double(), b.double(), offs), "Float32"),
        (lambda a, b, offs: F.grouped_mm(a, b, offs=offs, bias=a), "Bias"),
        (lambda a, b, offs: F.grouped_mm(a, b, offs=offs, out_dtype=torch.half), "output dtype"),
    ],
)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_bad_arguments_raise_stocks_error(fn, message):
    with pytest.raises(RuntimeError, match=message):
        vmap(fn)(*arguments("2d x 3d", (0, 0, 0)))


@pytest.mark.parametrize(("form", "dims"), MIXES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_autocast_changes_nothing(form, dims, dtype):
    a, b, offs = arguments(form, dims, sizes=(3, 5, 7), dtype=dtype)
    args = padded(a), padded(b), offs
    with torch.autocast("cpu"):
        result = vmap(product, dims)(*args)
    assert_equal(result, stock(loop(product, dims), *args))


@pytest.mark.parametrize("dims", [(0, 0, 0), (0, None, 0)], ids=str)
def test_a_traced_graph_holds_no_value_of_the_offsets(dims):
    a, b, offs = arguments("2d x 3d", dims)
    weight_gradient = grad(lambda *args: product(*args).sum(1).dot(torch.arange(8.0)), 1)
    graph = make_fx(lambda *args: vmap(weight_gradient, dims)(*args))(a, b, offs)
    assert_equal(graph(a, b, TAILS), vmap(weight_gradient, dims)(a, b, TAILS))
    with pytest.raises(RuntimeError, match="must not be negative or decrease"):
        graph(a, b, offs.flip(1))


class Footprint(TorchDispatchMode):
    """Counts the ops, and finds the largest storage that one returns."""

    calls = largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.calls += 1
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize(("form", "dims"), MIXES)
def test_a_larger_batch_takes_no_more_ops_and_no_copies_of_shared_weights(form, dims):
    # A shared operand is the large one.
    sizes = (64 if dims[0] is None else 4, 64, 64 if dims[1] is None else 4)
    args = arguments(form, dims, sizes=sizes)
    args = [x if x is None else x.clone() for x in args]  # each with a storage of its own size
    more = [torch.cat([x] * 8) if dim == 0 else x for x, dim in zip(args, dims, strict=True)]
    with Footprint() as few:
        vmap(product, dims)(*args)
    with Footprint() as many:
        result = vmap(product, dims)(*more)
    assert many.calls == few.calls
    # With offsets of its own, each example takes its own rows of a shared 2d operand.
    rows = [len(result) * x.nbytes for x in more[:2] if x.dim() == 2 and dims[2] == 0]
    assert many.largest <= max(result.nbytes, more[0].nbytes, more[1].nbytes, *rows)


def test_mixtrals_per_sample_gradients_match_the_loop_with_no_fallback():
    transformers = pytest.importorskip("transformers")
    config = transformers.MixtralConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=8,
        experts_implementation="grouped_mm",
        use_cache=False,
    )
    model = transformers.MixtralForCausalLM(config)
    params = dict(model.named_parameters())
    tokens = torch.randint(50, (3, 7))

    def loss(params, tokens):
        logits = functional_call(model, params, tokens[None]).logits[0]
        return F.cross_entropy(logits[:-1], tokens[1:])

    with batchrules.audit(strict=True):
        actual = vmap(grad(loss), (None, 0))(params, tokens)
    by_autograd = lambda tokens: torch.autograd.grad(loss(params, tokens), [*params.values()])
    for got, want in zip(actual.values(), stock(loop(by_autograd, (0,)), tokens), strict=True):
        assert_close(got, want, rtol=0, atol=2e-5 * want.abs().max().item())
